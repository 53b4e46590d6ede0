#include "jobs/doctor/doctor.h"

#include <gtest/gtest.h>

#include <cmath>
#include <map>

#include "core/error.h"
#include "kernels/reference/reference.h"

namespace halfbyte::test {
namespace {

/// A product that is wrong in one value, a table that is not finite, and a kernel that throws.
class Faulty : public kernels::Reference {
 public:
  void linear(Context& ctx, const Gemm& product) const override {
    Reference::linear(ctx, product);
    if (product.w.format == Format::int8) product.out.row<float>(product.out.rows() - 1)[0] += 1;
  }

  void rope_table(Context& ctx, const Tensor& positions, const Tensor& frequencies, float amplitude,
                  const Tensor& out) const override {
    Reference::rope_table(ctx, positions, frequencies, amplitude, out);
    out.data<float>()[0] = NAN;
  }

  void rotate_groups(Context& /*ctx*/, const Tensor& /*x*/, int64_t /*group*/, const Tensor& /*out*/) const override {
    fail("cannot load /home/some one/lib/kernels.so today");
  }
};

TEST(Doctor, NamesEachPlantedFaultAndNoOther) {
  const Faulty faulty;
  Context ctx({.threads = 1});
  kernels::substitute(ctx, faulty);
  const Json report = jobs::examine(ctx, {});
  EXPECT_FALSE(report["ok"].boolean());

  std::map<std::string, Json> failed;
  for (const Json& entry : report["kernels"].array()) {
    const std::string& name = entry["name"].string();
    const bool is_planted = name.starts_with("linear int8 ") || name == "rope table" || name == "rotate groups";
    EXPECT_EQ(entry["ok"].boolean(), !is_planted) << entry.dump();
    if (is_planted) failed[name] = entry;
  }
  ASSERT_EQ(failed.size(), 10U);
  const Json& wrong = failed.at("linear int8 wide f32 133x72x288");
  EXPECT_GT(wrong["error"].number(), wrong["bound"].number());
  EXPECT_EQ(wrong["used"].dump(), R"(["reference.linear"])");
  EXPECT_TRUE(failed.at("rope table")["error"].is_null());
  EXPECT_EQ(failed.at("rotate groups")["message"].string(), "cannot load kernels.so today");
  EXPECT_EQ(report["kernels"].array().back()["name"].string(), "backward attention");
}

}  // namespace
}  // namespace halfbyte::test
