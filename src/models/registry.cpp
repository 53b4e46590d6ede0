#include "models/family.h"

// clang-format off
namespace halfbyte::models {

namespace qwen { Family family(); Family moe_family(); Family gpt_oss_family(); }
namespace deepseek_v4 { Family family(); }
namespace h3 { Family family(); }

std::span<const Family> families() {
  static const std::vector<Family> kFamilies{
      qwen::family(),
      qwen::moe_family(),
      qwen::gpt_oss_family(),
      deepseek_v4::family(),
      h3::family(),
  };
  return kFamilies;
}

}  // namespace halfbyte::models
// clang-format on
