// Where a GPU's memory is the host's, a checkpoint's files must not stay in it once they are
// packed.

#include <gtest/gtest.h>

#include <fstream>
#include <regex>

#include "checkpoint/checkpoint.h"
#include "layer/layer.h"

namespace anyfp4::core {
namespace {

// Of the mapping that holds `pointer`.
int64_t resident_kib(const void* pointer) {
  std::ifstream maps("/proc/self/smaps");
  const std::regex range("^([0-9a-f]+)-([0-9a-f]+) ");
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  bool inside = false;
  for (std::string line; std::getline(maps, line);) {
    if (std::smatch match; std::regex_search(line, match, range)) {
      inside = std::stoull(match[1], nullptr, 16) <= address &&
               address < std::stoull(match[2], nullptr, 16);
    } else if (inside && line.starts_with("Rss:")) {
      return std::stoll(line.substr(4));
    }
  }
  return -1;
}

TEST(Pages, ALayersFilesLeaveMemoryAndReadTheSameAfterwards) {
  const Checkpoint checkpoint(FIXTURES "/qwen3moe-modelopt-nvfp4");
  const Checkpoint other(FIXTURES "/qwen3-modelopt-nvfp4");
  const LayerSpec spec = checkpoint.moe("model.layers.0.mlp.experts");
  const uint8_t* codes = spec.down->experts.back().codes.data;
  const std::vector<uint8_t> before(codes, codes + spec.down->shape.columns / 2);
  other.release_files_of(spec);
  EXPECT_GT(resident_kib(codes), 0);
  EXPECT_GT(resident_kib(other.other_tensors().front()->data), 0);
  checkpoint.release_files_of(spec);
  EXPECT_EQ(resident_kib(codes), 0);
  EXPECT_TRUE(std::equal(before.begin(), before.end(), codes));
}

TEST(Pages, JetsonsAndSparkShareTheHostsMemory) {
  for (const char* name : {"orin", "thor", "spark"}) EXPECT_TRUE(describe_device(name).integrated);
  for (const char* name : {"h100", "b200", "rtx5090", "sm_130", "cpu"}) {
    EXPECT_FALSE(describe_device(name).integrated);
  }
}

}  // namespace
}  // namespace anyfp4::core
