# Gets a package from conda-forge, by name and version, through the client py-rattler.
include_guard()

# pyproject.toml asks for the same, so that pip's builds already have it.
set(ANYFP4_CLIENT py-rattler==0.30.0)

# Sets `result` to the package's folder. If that fails it is empty, and `result`_ERROR says why.
# The packages for linux-64 serve any host that needs only their headers.
function(anyfp4_fetch result name version platform)
  set(folder ${PROJECT_BINARY_DIR}/_deps/${name}-${version})
  set(${result} ${folder} PARENT_SCOPE)
  if(EXISTS ${folder}/complete)
    return()
  endif()

  message(STATUS "anyfp4: fetching ${name} ${version} from conda-forge")
  find_package(Python 3.10 QUIET COMPONENTS Interpreter)
  set(client ${PROJECT_BINARY_DIR}/_deps/client)
  set(python ${CMAKE_COMMAND} -E env --modify PYTHONPATH=path_list_prepend:${client}
    ${Python_EXECUTABLE})
  set(status 1)
  set(error "that needs Python 3.10 or later, with pip")
  if(Python_FOUND)
    execute_process(COMMAND ${python} -c "import rattler" RESULT_VARIABLE status ERROR_QUIET)
    if(status)
      execute_process(COMMAND ${python} -m pip install --quiet --target ${client} ${ANYFP4_CLIENT}
        RESULT_VARIABLE status ERROR_VARIABLE error)
    endif()
  endif()
  if(NOT status)
    file(REMOVE_RECURSE ${folder})
    execute_process(
      COMMAND ${python} ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/fetch.py ${name}==${version} ${platform}
        ${folder}
      RESULT_VARIABLE status ERROR_VARIABLE error)
  endif()

  if(status)
    # The last line of a traceback has the cause.
    string(STRIP "${error}" error)
    string(REGEX MATCH "[^\n]+$" error "${error}")
    set(${result} "" PARENT_SCOPE)
    set(${result}_ERROR "${name} ${version} could not be fetched: ${error}" PARENT_SCOPE)
  else()
    file(TOUCH ${folder}/complete)
  endif()
endfunction()
