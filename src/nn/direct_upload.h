// The fast way to a GPU: a layer's bytes are uploaded as they lie in the file, and joined and repacked there.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "io/checkpoint.h"
#include "nn/linear.h"

namespace halfbyte::nn {

/// Where weights lie on a GPU: in memory of their own, which does not fragment the context's arena, or in that arena,
/// from which weights that stream can be taken without allocating.
enum class Storage : uint8_t { resident, arena };

Tensor allocate_weight(Context& ctx, const Shape& shape, DType dtype, Storage storage);

/// A layer of a checkpoint, with the number of outputs that the model expects of it.
struct StoredPart {
  std::string name;
  int64_t rows;
};

/// `parts`, which read the same `cols` inputs, as one matrix on the device. Nothing if they need work on the host, such
/// as cutting off padding, or if `Checkpoint::linear` might refuse them. The checkpoint does not count FP4 ones as
/// used.
std::optional<LinearWeights> read_to_device(Context& ctx, const io::Checkpoint& checkpoint,
                                            const std::vector<StoredPart>& parts, int64_t cols,
                                            Storage storage = Storage::arena);

/// `reorder_rows` for such a layer, in the arena. Nothing unless the runs are of whole tiles.
std::optional<LinearWeights> reorder_on_device(Context& ctx, const LinearWeights& layer,
                                               const std::vector<RowRun>& runs);

/// One matrix by the quickest way to the context's device: in its arena, or else on the host.
QuantMatrix read_matrix(Context& ctx, const io::Checkpoint& checkpoint, const StoredPart& part, int64_t cols);

/// A layer for a caller that reshapes it on the device. For a GPU, dense codes are a view of the file, so
/// `Checkpoint::require_unchanged` must follow their upload.
LinearWeights read_for_upload(Context& ctx, const io::Checkpoint& checkpoint, const std::string& name);

/// Such codes on the context's device: in its arena, or themselves. The file's pages are let go.
Tensor upload_codes(Context& ctx, const Tensor& codes);

/// `matrix`, which has whole tiles and lies anywhere, as NVFP4 on the context's device. It is rounded as activations
/// are, without the search for scales that `quantize` makes, so a GPU takes no longer than the upload does.
QuantMatrix quantize_on_device(Context& ctx, const QuantMatrix& matrix, Storage storage = Storage::resident);

}  // namespace halfbyte::nn
