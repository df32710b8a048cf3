#include "plan/device.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <regex>
#include <vector>

#include "base/error.h"
#include "plan/family.h"

namespace anyfp4::core {
namespace {

Device gpu(const char* name, int capability, int sm_count, int shared_kib, int threads_per_sm,
           int64_t memory_gib, int64_t l2_mib, double gigabytes_per_second, double teraflops,
           double fp8_teraflops = 0, double fp4_teraflops = 0) {
  return {.name = name,
          .capability = capability,
          .sm_count = sm_count,
          .shared_bytes_per_block = shared_kib * 1024,
          .shared_bytes_per_sm = (shared_kib + 1) * 1024,
          .threads_per_sm = threads_per_sm,
          .memory_bytes = memory_gib << 30,
          .l2_bytes = l2_mib << 20,
          .integrated = capability == 87 || capability == 110 || capability == 121,
          .bytes_per_us = gigabytes_per_second * 1e3,
          .flops_per_us = teraflops * 1e6,
          .fp8_flops_per_us = fp8_teraflops * 1e6,
          .fp4_flops_per_us = fp4_teraflops * 1e6};
}

// The last product of each compute capability stands for it.
const std::vector<Device>& known_gpus() {
  // Rates are from data sheets, except that mma.sync reaches only part of the peak on GPUs whose
  // tensor cores are built for wgmma or tcgen05: those get the H100's rate per SM and clock.
  static const std::vector<Device> gpus = {
      gpu("A100", 80, 108, 163, 2048, 80, 40, 2039, 312),
      gpu("RTX A6000", 86, 84, 99, 1536, 48, 6, 768, 155),
      gpu("RTX 3090", 86, 82, 99, 1536, 24, 6, 936, 71),
      gpu("Jetson AGX Orin", 87, 16, 163, 1536, 64, 4, 205, 43),
      gpu("L40S", 89, 142, 99, 1536, 48, 96, 864, 362, 733),
      gpu("RTX 4090", 89, 128, 99, 1536, 24, 72, 1008, 165, 330),
      gpu("H200", 90, 132, 227, 2048, 141, 50, 4800, 620),
      gpu("H100", 90, 132, 227, 2048, 80, 50, 3350, 620),
      gpu("B200", 100, 148, 227, 2048, 180, 126, 7700, 700, 4500, 9000),
      gpu("B300", 103, 148, 227, 2048, 270, 126, 8000, 700, 4500, 9000),  // its own MMAs are faster
      gpu("Jetson AGX Thor", 110, 20, 227, 1536, 128, 32, 273, 80, 518, 1035),
      gpu("RTX 5090", 120, 170, 99, 1536, 32, 96, 1792, 210, 419, 1676),
      gpu("RTX PRO 6000", 120, 188, 99, 1536, 96, 128, 1792, 504, 1008, 2015),
      gpu("DGX Spark", 121, 48, 99, 1536, 128, 24, 273, 125, 250, 500),
  };
  return gpus;
}

// So that "GeForce RTX 5090", "rtx-5090" and "5090" are one, as are "DGX Spark" and "spark".
std::string plain_name(std::string_view name) {
  static const std::regex noise(R"(nvidia|geforce|jetson|agx|dgx|rtx|[\s_-])");
  std::string lower(name.substr(0, 100));
  for (char& c : lower) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return std::regex_replace(lower, noise, "");
}

// Their tensor cores add in FP32 at half the rate of the same chip's in other products.
bool is_geforce(std::string_view name) {
  static const std::regex pattern(R"(GeForce|^RTX \d0\d0$)");
  return std::regex_search(name.begin(), name.end(), pattern);
}

// CUDA 12 numbers Thor so. Its code is neither SM100's nor SM110's.
constexpr int kThorInCuda12 = 101;

Device with_images(Device device, std::string_view built_images, bool has_cutlass) {
  device.image = image_for(device.capability, built_images);
  device.image_is_built = !device.image.empty();
  if (!device.image_is_built) device.image = image_for(device.capability, ANYFP4_ALL_IMAGES);
  device.has_cutlass = has_cutlass || !device.image_is_built;
  return device;
}

}  // namespace

bool Device::has_clusters() const { return capability >= 90 && !image.starts_with("compute_8"); }

// SM90, SM100 and SM110 accept the instruction too, but run it at 16 bits.
bool Device::has_fp8_mma_sync() const {
  return (capability == 89 || capability / 10 == 12) && image.starts_with("sm_");
}

bool Device::has_family_image() const { return image.ends_with('f') || image.ends_with('a'); }

double Device::flops_per_us_at(Precision precision) const {
  if (precision == Precision::kA16) return flops_per_us;
  return precision == Precision::kA8 ? fp8_flops_per_us : fp4_flops_per_us;
}

std::vector<int> known_capabilities() {
  std::vector<int> capabilities;
  for (const Device& known : known_gpus()) capabilities.push_back(known.capability);
  capabilities.erase(std::unique(capabilities.begin(), capabilities.end()), capabilities.end());
  return capabilities;
}

Device describe_gpu(int capability, std::string_view built_images, bool has_cutlass) {
  const int like = capability == kThorInCuda12 ? 110 : capability;
  Device device = known_gpus().front();
  for (const Device& known : known_gpus()) {
    if (known.capability <= like) device = known;
  }
  if (device.capability != like) {
    device.name = "unknown GPU";
    device.memory_bytes = 0;
    device.integrated = false;
  }
  device.capability = capability;
  return with_images(device, built_images, has_cutlass);
}

Device describe_gpu(int capability) {
  return describe_gpu(capability, ANYFP4_BUILT_IMAGES, ANYFP4_WITH_CUTLASS);
}

Device resized(Device device, int sm_count) {
  const double size = static_cast<double>(sm_count) / device.sm_count;
  for (double* rate : {&device.bytes_per_us, &device.flops_per_us, &device.fp8_flops_per_us,
                       &device.fp4_flops_per_us}) {
    *rate *= size;
  }
  device.sm_count = sm_count;
  return device;
}

Device describe_product(const std::string& name, int capability, int sm_count) {
  Device device = describe_gpu(capability);
  for (const Device& known : known_gpus()) {
    if (known.capability != capability || is_geforce(known.name) != is_geforce(name)) continue;
    device = with_images(known, ANYFP4_BUILT_IMAGES, ANYFP4_WITH_CUTLASS);
    if (plain_name(name).find(plain_name(known.name)) != std::string::npos) break;
  }
  device.name = name;
  return resized(device, sm_count);
}

Device after_tune(Device device) {
  for (const Kernel& kernel : all_kernels()) {
    Verdict& verdict = device.tuning[kernel].verdict;
    if (needs_admission(kernel) && verdict == Verdict::kUntested) verdict = Verdict::kPassed;
  }
  return device;
}

Device describe_device(std::string_view name) {
  if (name == "cpu") return {.name = "CPU", .image = "host"};
  std::vector<std::string> products;
  for (const Device& known : known_gpus()) {
    if (plain_name(known.name) == plain_name(name)) {
      return with_images(known, ANYFP4_BUILT_IMAGES, ANYFP4_WITH_CUTLASS);
    }
    products.push_back(known.name);
  }
  std::match_results<std::string_view::const_iterator> match;
  require(std::regex_match(name.begin(), name.end(), match,
                           std::regex(R"((?:sm_?)?([1-9]\d?)\.?(\d)[af]?)", std::regex::icase)),
          "unknown GPU '{}': name a compute capability, such as sm_120, cpu, or one of {}", name,
          fmt::join(products, ", "));
  return describe_gpu(std::stoi(match[1]) * 10 + std::stoi(match[2]));
}

std::string image_for(int capability, std::string_view images) {
  const auto is_jetson = [](int own) { return own == 87 || own == kThorInCuda12; };
  std::string cubin;
  std::string ptx;
  const std::regex pattern(R"((sm|compute)_(\d+)([af]?))");
  using Matches = std::regex_iterator<std::string_view::const_iterator>;
  for (Matches match(images.begin(), images.end(), pattern); match != Matches(); ++match) {
    const int target = std::stoi((*match)[2]);
    if (target > capability || ((*match)[3] == "a" && target != capability)) continue;
    if ((*match)[1] == "compute") {
      ptx = match->str();
    } else if (target == capability ||
               (target / 10 == capability / 10 && !is_jetson(capability) && !is_jetson(target))) {
      // A cubin serves later GPUs of its major version, but these two stand apart.
      cubin = match->str();
    }
  }
  return cubin.empty() ? ptx : cubin;
}

}  // namespace anyfp4::core
