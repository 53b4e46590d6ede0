#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "io/checkpoint.h"
#include "io/layer_reader.h"
#include "io/mapped_file.h"
#include "nn/expert_cache.h"

namespace halfbyte::nn {

/// FP4 matrices of one size and byte order, which go from their files to a device many at a time: all threads read a
/// batch, one copy moves it and one kernel repacks it.
class StoredExperts {
 public:
  /// The matrices of `layers`, which are the checkpoint's own, in turn. Null if any needs more than repacking.
  static std::shared_ptr<const StoredExperts> find(const io::Checkpoint& checkpoint,
                                                   const std::vector<const io::StoredLayer*>& layers, int64_t rows,
                                                   int64_t cols);

  StoredExperts(io::Checkpoint checkpoint, const std::vector<const io::StoredLayer*>& layers);

  /// The matrices of `requests` in their slots, in order with the context's other work. As after `ops::repack`, a copy
  /// must be queued before a GEMM reads them. `again` says that they will be read many times.
  std::vector<QuantMatrix> read(Context& ctx, const std::vector<ExpertRequest>& requests, bool again) const;

 private:
  /// Where some of a matrix's bytes lie.
  struct Extent {
    size_t file;
    int64_t offset;
  };
  struct Matrix {
    io::LayerReader reader;
    Extent codes;
    Extent scales;
  };
  class Batch;

  Extent extent_of(const std::string& tensor, int64_t offset);

  io::Checkpoint checkpoint_;
  const io::StoredLayer& like_;
  int64_t code_bytes_;
  int64_t scale_bytes_;
  bool fits_host_;                                  ///< the files would leave at least half of the free memory
  mutable std::vector<std::atomic<bool>> checked_;  ///< a matrix's scales are checked on its first reading
  ThreadPool calling_thread_{1};
  std::vector<const io::SafetensorsFile*> shards_;
  std::vector<std::shared_ptr<const io::MappedFile>> files_;  ///< beside `shards_`
  std::vector<Matrix> matrices_;
};

}  // namespace halfbyte::nn
