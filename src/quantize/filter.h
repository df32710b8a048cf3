// The user's choice of modules.
#pragma once

#include <set>
#include <string>
#include <vector>

namespace anyfp4::core {

// A glob matches whole parts of a name, anywhere in it: "o_proj", "layers.0" or "*_attn.q*".
class Filter {
 public:
  Filter(std::vector<std::string> ignore, std::vector<std::string> only);

  // Why the module is to stay as it is, or null.
  const char* reason_to_leave(const std::string& module);

  // A glob that has matched nothing so far is probably mistyped.
  void require_all_matched() const;

 private:
  bool any_matches(const std::vector<std::string>& globs, const std::string& module);

  std::vector<std::string> ignore_;
  std::vector<std::string> only_;
  std::set<std::string> matched_;
};

}  // namespace anyfp4::core
