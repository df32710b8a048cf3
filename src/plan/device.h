// Devices as plain data, so that any GPU's plans can be made and tested without it.
#pragma once

#include <string>
#include <string_view>

#include "format/types.h"

namespace anyfp4::core {

struct Device {
  std::string name;
  int capability = 0;  // major * 10 + minor; 0 for the CPU
  int sm_count = 0;
  int shared_bytes_per_block = 0;
  int shared_bytes_per_sm = 0;
  int threads_per_sm = 0;
  double bytes_per_us = 0;     // of memory
  double flops_per_us = 0;     // of mma.sync on 16-bit inputs
  std::string image;           // the code that the device loads
  bool image_is_built = true;  // if not, plans are those of a full build, and nothing can run

  // In its code too: a build for older GPUs can reach a newer one through PTX.
  bool has_clusters() const;
  bool is_gpu() const { return capability != 0; }
};

// A GPU that we don't know is described as the nearest older one.
Device describe_gpu(int capability, std::string_view built_images = ANYFP4_BUILT_IMAGES);

// "sm_120", "120", "12.0" or "cpu".
Device describe_device(std::string_view name);

// Which of `images` ("sm_80+sm_120f+compute_90") a GPU loads; empty if none.
std::string image_for(int capability, std::string_view images);

inline Layout default_layout(const Device& device) {
  return device.is_gpu() ? Layout::kTiled : Layout::kPanel;
}

}  // namespace anyfp4::core
