# Writes OUTPUT, a source file that defines build_id(). A tuning profile is for one such id.
file(GLOB_RECURSE sources ${SOURCE_DIR}/*)
set(all "${SETTINGS}")
foreach(source IN LISTS sources)
  file(SHA256 ${source} hash)
  string(APPEND all ${hash})
endforeach()
string(SHA256 hash "${all}")
string(SUBSTRING ${hash} 0 12 hash)
file(WRITE ${OUTPUT}
  "namespace anyfp4::core {\nconst char* build_id() { return \"${VERSION}+${hash}\"; }\n}\n")
