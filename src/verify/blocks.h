// Each family's block as a graph. Only that block's tensors are read.
#pragma once

#include "models/h3/adaln.h"
#include "models/h3/packing.h"
#include "verify/graph.h"

namespace halfbyte::jobs::compare {

/// `time` is AdaLN's input [timesteps, time_width]. Tensors are on the host.
Graph h3_block(const models::h3::Reader& reader, int64_t index, const Tensor& hidden, const Tensor& positions,
               const Tensor& time, const std::vector<int32_t>& adaln_rows, ThreadPool& threads);
/// Makes the attention of that graph sparse, with the block's gate for VSA.
void make_sparse(Graph& graph, const models::h3::Reader& reader, int64_t index, const BlockSparsity& sparsity,
                 ThreadPool& threads);

/// A Llama or Qwen layer on the rows of one sequence, from position 0.
Graph qwen_layer(Context& ctx, const io::Checkpoint& checkpoint, int64_t index, const Tensor& hidden);

/// The layers of a Llama or Qwen model that the checkpoint holds.
std::vector<int64_t> qwen_layers(const io::Checkpoint& checkpoint);

}  // namespace halfbyte::jobs::compare
