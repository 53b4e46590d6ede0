#include "io/module_patterns.h"

#include "support/support.h"

namespace halfbyte::test {
namespace {

// The answers are those of Python's re.match(r"(.*\.)?(PATTERN)$", name), which PEFT calls.
TEST(ModulePatterns, ReadEscapesAndGroupsAsPythonDoes) {
  io::ModulePatterns patterns;
  const auto matches = [&](const char* pattern) {
    return patterns.matches(pattern, "model.layers.12.self_attn.q_proj", "a test");
  };
  for (const char* pattern : {R"(layers\.\d+\.self_attn\.q_proj)", R"(layers\.[\d]+\.\w+\.q\_proj)", "(?:q|v)_proj",
                              R"([\w\.\-]+proj)", R"(layers[^\d]12.*)"})
    EXPECT_TRUE(matches(pattern)) << pattern;
  for (const char* pattern : {R"(layers\.[\d]\.self_attn\.q_proj)", R"(self\.attn.q_proj)", "(?:k|v)_proj",
                              R"([a\-z]_proj)", R"(layers\.[^\d]+.*q_proj)"})
    EXPECT_FALSE(matches(pattern)) << pattern;
}

}  // namespace
}  // namespace halfbyte::test
