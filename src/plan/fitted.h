// A constant of a cost model that was fitted to measured times.
#pragma once

#include <vector>

namespace anyfp4::core {

// The library only reads these. bench/fit_planner.cpp varies them, so that it fits the very code
// that the planner runs.
class Fitted {
 public:
  Fitted(const char* name, double value) : name_(name), value_(value) { all().push_back(this); }
  Fitted(const Fitted&) = delete;
  Fitted& operator=(const Fitted&) = delete;
  ~Fitted() = default;

  operator double() const { return value_; }
  const char* name() const { return name_; }
  void vary(double value) const { value_ = value; }

  static std::vector<const Fitted*>& all() {
    static std::vector<const Fitted*> constants;
    return constants;
  }

 private:
  const char* name_;
  mutable double value_;
};

}  // namespace anyfp4::core
