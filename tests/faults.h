// Kernels that go wrong, for the tests of `anyfp4 tune`.
#pragma once

namespace anyfp4::core {

enum class Fault { kNone, kTrap, kHang, kTooMuchSharedMemory, kWrongAnswer };

// Returns the cudaError_t of the launch. kWrongAnswer overwrites the first 16 bits of `out`.
int launch_fault(Fault fault, void* out, void* stream);

}  // namespace anyfp4::core
