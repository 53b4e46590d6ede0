// What a layer is for, as far as its name tells. `convert` needs this for models that it cannot run, too.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace halfbyte::jobs {

enum class LayerRole : uint8_t {
  in_block,   ///< a projection in a numbered block: the bulk of a model
  outside,    ///< any other matrix with no special role
  embedding,  ///< of tokens
  head,
  sensitive,  ///< small or easily harmed: routers, modulation, vision towers, draft heads
};

LayerRole role_of(std::string_view layer);

/// The first number in the name.
std::optional<int64_t> block_of(std::string_view layer);

/// The same text for layers that runtimes join into one matrix under one global scale, such as q, k and v.
std::string fusion_group_of(std::string_view layer);

}  // namespace halfbyte::jobs
