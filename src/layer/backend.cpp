#include "layer/backend.h"

#include <atomic>
#include <charconv>

#include "base/error.h"
#include "layer/admission.h"
#include "plan/profile.h"

namespace anyfp4::core {

std::shared_ptr<const Device> Backend::tuned_device() const {
  std::error_code no_profile;
  const auto time = std::filesystem::last_write_time(profile_path(key_of(device())), no_profile);
  const std::scoped_lock lock(mutex_);
  if (tuned_device_ == nullptr || time != profile_time_) {
    static std::atomic<uint64_t> made = 0;
    Device tuned = with_saved_profile(device());
    tuned.serial = ++made;
    tuned_device_ = std::make_shared<const Device>(std::move(tuned));
    profile_time_ = time;
  }
  return tuned_device_;
}

std::shared_ptr<const Device> Backend::admitted_device() const {
  std::call_once(admission_, admit_native_kernels, *this);
  return tuned_device();
}

#if !ANYFP4_WITH_CUDA
const Backend* gpu_backend(int /*index*/) { return nullptr; }
#endif

const Backend& find_backend(std::string_view name) {
  if (name == "cpu") return cpu_backend();
  int index = -1;
  if (!name.empty() && name != "cuda") {
    constexpr std::string_view kPrefix = "cuda:";
    const char* end = name.data() + name.size();
    require(name.starts_with(kPrefix) &&
                std::from_chars(name.data() + kPrefix.size(), end, index).ptr == end && index >= 0,
            "unknown device '{}': use cpu, cuda or cuda:N", name);
  }
  if (const Backend* gpu = gpu_backend(index)) return *gpu;
  if (name.empty()) return cpu_backend();
  fail(ANYFP4_DEVICE_ERROR, "device '{}' was asked for, but {}", name,
       ANYFP4_WITH_CUDA ? "this machine has no NVIDIA GPU" : "anyfp4 was built without CUDA");
}

}  // namespace anyfp4::core
