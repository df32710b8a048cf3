#include "checkpoint/json_stream.h"

#include <array>

#include "checkpoint/limits.h"

namespace anyfp4::core {
namespace {

using Type = Json::value_t;

// nlohmann's SAX interface.
class Reader {
 public:
  Reader(const std::filesystem::path& file, const std::function<void(const JsonValue&)>& visit)
      : file_(&file), visit_(&visit) {}

  bool null() { return found(Type::null); }
  bool boolean(bool /*value*/) { return found(Type::boolean); }
  bool number_integer(int64_t /*negative*/) { return found(Type::number_integer); }
  bool number_unsigned(uint64_t value) { return found(Type::number_unsigned, value); }
  bool number_float(double /*value*/, const std::string& /*text*/) {
    return found(Type::number_float);
  }
  bool string(const std::string& text) { return found(Type::string, 0, text); }
  bool binary(const Json::binary_t& /*bytes*/) { return found(Type::binary); }
  bool start_object(size_t /*size*/) { return open(Type::object); }
  bool start_array(size_t /*size*/) { return open(Type::array); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }

  bool key(const std::string& text) {
    path_[depth_ - 1] = text;
    return true;
  }

  template <typename Exception>
  static bool parse_error(size_t /*place*/, const std::string& /*token*/, const Exception& error) {
    throw Exception(error);
  }

 private:
  bool found(Type type, uint64_t number = 0, std::string_view text = {}) {
    if (depth_ > 0) {
      (*visit_)({{path_.data(), depth_}, type, number, text});
    } else if (type != Type::object) {
      refuse(*file_, "expected a JSON object, but found {}", Json(type).type_name());
    }
    return true;
  }

  bool open(Type type) {
    found(type);
    if (depth_ == path_.size()) refuse(*file_, "JSON nested over {} deep", kDeepestNesting);
    path_[depth_++].clear();
    return true;
  }

  bool close() {
    --depth_;
    return true;
  }

  const std::filesystem::path* file_;
  const std::function<void(const JsonValue&)>* visit_;
  std::array<std::string, kDeepestNesting> path_;
  size_t depth_ = 0;
};

}  // namespace

void stream_json(std::string_view text, const std::filesystem::path& file,
                 const std::function<void(const JsonValue&)>& visit) {
  Reader reader(file, visit);
  blaming(file, [&] { Json::sax_parse(text, &reader); });
}

}  // namespace anyfp4::core
