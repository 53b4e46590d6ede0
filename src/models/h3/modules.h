// Every module of the denoiser that has weights, under both of its names. The original names are the ones used here.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "io/dialect.h"
#include "models/h3/config.h"
#include "nn/tensor_table.h"

namespace halfbyte::models::h3 {

using io::QkvOrder;
using nn::RowRun;

struct Module {
  enum class Kind : uint8_t {
    gain,        ///< a norm's weight, [rows]
    qkv,         ///< diffusers has three layers for it
    fc1,         ///< diffusers has its halves the other way round
    projection,  ///< the other layers of a block
    text_in,     ///< this and the next two have a bias
    adaln,       ///< this and the kinds below run in f32
    precise,
    basis,  ///< has no bias
  };

  std::string name;
  std::vector<std::string> diffusers_names;
  Kind kind;
  int64_t rows;
  int64_t cols = 0;

  bool has_bias() const { return kind >= Kind::text_in && kind != Kind::basis; }
  bool runs_in_f32() const { return kind >= Kind::adaln; }
};

constexpr std::string_view kTimeTable = "adaln_t_table";
/// In FastVideo's rank-reduced models, such as FastH3 Trim, this layer stands between the time embedder and AdaLN.
constexpr std::string_view kTimeBasis = "adaln_basis";
constexpr std::string_view kRopeFrequencies = "rope.inv_freq";
/// Under a block's prefix, in the order in which they run.
constexpr std::array<std::string_view, 4> kBlockLayers{"attn.qkv_proj", "attn.out_proj", "mlp.fc1", "mlp.fc2"};
/// Only in FastH3. It reads the input of "attn.qkv_proj".
constexpr std::string_view kGate = "attn.to_gate_compress";
constexpr std::string_view kAdaln = "adaln_proj.linear";

std::string block_prefix(int64_t index);
std::string refiner_prefix(int64_t index);

std::vector<Module> modules_of(const Config& config);
/// A block's gate, without the block's prefix.
Module gate_module(const Config& config);

/// base^(-i / count), for a checkpoint that does not store them.
std::vector<float> usual_rope_frequencies(const Config& config);

/// The runs that, joined, put a file's rows of `module` in our order: banded, and [gate; value]. Empty if they are.
std::vector<RowRun> reordering(const Module& module, const Config& config, bool has_diffusers_name, QkvOrder order);

}  // namespace halfbyte::models::h3
