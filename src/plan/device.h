// Devices as plain data, so that any GPU's plans can be made and tested without it.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "plan/tuning.h"

namespace anyfp4::core {

struct Device {
  std::string name;
  int capability = 0;  // major * 10 + minor; 0 for the CPU
  int sm_count = 0;
  int shared_bytes_per_block = 0;
  int shared_bytes_per_sm = 0;
  int threads_per_sm = 0;
  int64_t memory_bytes = 0;  // of a GPU
  int64_t l2_bytes = 0;
  bool integrated = false;      // so that its memory is the host's too
  double bytes_per_us = 0;      // of memory
  double flops_per_us = 0;      // of mma.sync on 16-bit inputs
  double fp8_flops_per_us = 0;  // these two of the kernels for SM89 and Blackwell; else 0
  double fp4_flops_per_us = 0;
  std::string driver;
  std::string image;           // the code that the device loads
  bool image_is_built = true;  // if not, plans are those of a full build, and nothing can run
  bool has_cutlass = true;     // in the build
  bool is_twin = false;        // an H100 that stands in for this GPU, in the tests
  Tuning tuning;
  uint64_t serial = 0;  // each that a backend gives to layers has its own

  bool is_gpu() const { return capability != 0; }
  bool has_fp4() const { return fp4_flops_per_us > 0; }
  bool has_tcgen05() const { return capability / 10 == 10 || capability / 10 == 11; }
  double flops_per_us_at(Precision precision) const;

  // Each of these is in its code too: a build for older GPUs can reach a newer one through PTX.
  bool has_clusters() const;
  bool has_fp8_mma_sync() const;
  bool has_family_image() const;
};

// One for each supported compute capability, oldest first.
std::vector<int> known_capabilities();

// A GPU that we don't know is described as the nearest older one.
Device describe_gpu(int capability, std::string_view built_images, bool has_cutlass = true);

// The same for this build.
Device describe_gpu(int capability);

// With its rates scaled to that size.
Device resized(Device device, int sm_count);

// A GPU as its driver names it. One that we don't know gets the rates for each SM of its nearest
// kin.
Device describe_product(const std::string& name, int capability, int sm_count);

// As it will be once `anyfp4 tune` has passed each kernel that awaits admission.
Device after_tune(Device device);

// "sm_120", "120", "12.0", "cpu", or a product such as "rtx5090".
Device describe_device(std::string_view name);

// Which of `images` ("sm_80+sm_120f+compute_90") a GPU loads; empty if none.
std::string image_for(int capability, std::string_view images);

}  // namespace anyfp4::core
