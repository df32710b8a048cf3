#include "cuda/staging.h"

#include "cuda/entry_points.h"
#include "cuda/runtime.h"

namespace anyfp4::core {
namespace {

// The driver hands out memory in such pages, so less would save nothing.
constexpr int64_t kStagingBytes = 2 << 20;

void start_copy(void* to, const void* from, size_t bytes) {
  check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, cudaStreamPerThread), "copying");
}

template <typename... Arguments>
void launch(const void* entry, int64_t rows, Arguments... arguments) {
  std::array<void*, sizeof...(Arguments)> pointers = {&arguments...};
  check_cuda(cudaLaunchKernel(entry, grid_of(ceil_div(rows, kPackThreads / 32), 1), kPackThreads,
                              pointers.data(), 0, cudaStreamPerThread),
             "packing or unpacking weights");
}

bool is_pageable(const void* pointer) {
  cudaPointerAttributes attributes{};
  check_cuda(cudaPointerGetAttributes(&attributes, pointer), "looking at the weights' memory");
  return attributes.type == cudaMemoryTypeUnregistered;
}

// The buffer, and the pieces of a matrix that it holds. A row that is longer has it to itself.
class Staging {
 public:
  Staging(const WeightShape& shape, const Backend& backend)
      : code_bytes_(shape.columns / 2),
        scale_bytes_(shape.columns / shape.block),
        rows_(std::clamp<int64_t>(kStagingBytes / (code_bytes_ + scale_bytes_), 1, shape.rows)),
        integrated_(backend.device().integrated),
        memory_(backend.allocate(rows_ * (code_bytes_ + scale_bytes_))) {}

  int64_t code_bytes() const { return code_bytes_; }  // of a row
  int64_t scale_bytes() const { return scale_bytes_; }
  uint8_t* codes() const { return memory_.get(); }
  uint8_t* scales() const { return codes() + rows_ * code_bytes_; }

  // Calls visit(the piece's place, its first row).
  template <typename Visitor>
  void for_each_piece(const MatrixPlace& whole, Visitor visit) const {
    for (int64_t first = 0; first < whole.shape.rows; first += rows_) {
      MatrixPlace piece = whole;
      piece.shape.rows = std::min(rows_, whole.shape.rows - first);
      piece.first_row += static_cast<int>(first);
      visit(piece, first);
    }
  }

  // A transposed matrix stays so, as its columns are what can be copied in runs.
  ByteMatrix fill(uint8_t* to, const ByteMatrix& from, int64_t first_row, int64_t rows,
                  int64_t columns) {
    const uint8_t* first = &from.at(first_row, 0);
    const bool transposed = from.column_stride != 1;
    const Runs runs = transposed ? Runs{first, columns, from.column_stride, rows, from.row_stride}
                                 : Runs{first, rows, from.row_stride, columns, 1};
    // Every other row of a transposed matrix has no runs at all. Only a checkpoint's files, which
    // are in host memory, hold such a one. And an integrated GPU reads pageable memory itself, so
    // it would take a file's pages fault by fault, which is reported to crawl or to hang.
    if (runs.step != 1 || (integrated_ && is_pageable(first))) {
      gather(to, runs);
    } else if (runs.pitch == runs.length || runs.count == 1) {
      start_copy(to, first, runs.count * runs.length);
    } else {
      check_cuda(cudaMemcpy2DAsync(to, runs.length, first, runs.pitch, runs.length, runs.count,
                                   cudaMemcpyDefault, cudaStreamPerThread),
                 "copying");
    }
    return transposed ? ByteMatrix{to, 1, rows} : ByteMatrix{to, columns};
  }

 private:
  struct Runs {
    const uint8_t* first;
    int64_t count;
    int64_t pitch;  // from one to the next
    int64_t length;
    int64_t step;  // within one
  };

  // One pinned buffer is enough: the CPU fills it while the piece before is being packed.
  void gather(uint8_t* to, const Runs& runs) {
    if (!pinned_) {
      void* pointer = nullptr;
      check_cuda(cudaMallocHost(&pointer, rows_ * code_bytes_), "allocating pinned memory");
      pinned_ = {static_cast<uint8_t*>(pointer), cudaFreeHost};
    }
    for (int64_t run = 0; run < runs.count; ++run) {
      const uint8_t* source = runs.first + run * runs.pitch;
      uint8_t* target = pinned_.get() + run * runs.length;
      if (runs.step == 1) {
        std::copy_n(source, runs.length, target);
      } else {
        for (int64_t i = 0; i < runs.length; ++i) target[i] = source[i * runs.step];
      }
    }
    start_copy(to, pinned_.get(), runs.count * runs.length);
    check_cuda(cudaStreamSynchronize(cudaStreamPerThread), "copying");  // before it is filled again
  }

  int64_t code_bytes_;
  int64_t scale_bytes_;
  int64_t rows_;
  bool integrated_;
  Memory memory_;
  Memory pinned_;
};

}  // namespace

std::vector<PackReport> pack_on_gpu(std::span<const PackJob> jobs, const Backend& backend) {
  const MatrixPlace& like = jobs.front().place;
  const void* entry = pack_entries(like.packed.layout, like.shape.block).pack;
  Staging staging(like.shape, backend);
  std::vector<PackReport> reports(jobs.size());
  const size_t report_bytes = reports.size() * sizeof(PackReport);
  const Memory on_device = backend.allocate(report_bytes);
  start_copy(on_device.get(), reports.data(), report_bytes);
  auto* report = reinterpret_cast<PackReport*>(on_device.get());
  for (const PackJob& job : jobs) {
    staging.for_each_piece(job.place, [&](const MatrixPlace& piece, int64_t first) {
      const int64_t rows = piece.shape.rows;
      const PackJob staged{
          piece, staging.fill(staging.codes(), job.codes, first, rows, staging.code_bytes()),
          staging.fill(staging.scales(), job.scales, first, rows, staging.scale_bytes())};
      launch(entry, rows, staged, report, static_cast<int>(first));
    });
    ++report;
  }
  start_copy(reports.data(), on_device.get(), report_bytes);
  check_cuda(cudaStreamSynchronize(cudaStreamPerThread), "packing weights");
  return reports;
}

void unpack_on_gpu(std::span<const UnpackJob> jobs, const Backend& backend) {
  const MatrixPlace& like = jobs.front().place;
  const void* entry = pack_entries(like.packed.layout, like.shape.block).unpack;
  const Staging staging(like.shape, backend);
  for (const UnpackJob& job : jobs) {
    staging.for_each_piece(job.place, [&](const MatrixPlace& piece, int64_t first) {
      const int64_t rows = piece.shape.rows;
      launch(entry, rows, UnpackJob{piece, staging.codes(), staging.scales()});
      start_copy(job.codes + first * staging.code_bytes(), staging.codes(),
                 rows * staging.code_bytes());
      start_copy(job.scales + first * staging.scale_bytes(), staging.scales(),
                 rows * staging.scale_bytes());
    });
  }
  check_cuda(cudaStreamSynchronize(cudaStreamPerThread), "unpacking weights");
}

}  // namespace anyfp4::core
