#include "cuda/jobs/launch.h"
#include "families/hopper_experts/kernels.h"

namespace anyfp4::core::hopper_experts {

const Launcher& launcher() {
  static const jobs::JobsLauncher instance({design_of, [](size_t row, int block, Dtype dtype) {
                                              return (block == 16 ? entry<16> : entry<32>)(row,
                                                                                           dtype);
                                            }});
  return instance;
}

}  // namespace anyfp4::core::hopper_experts
