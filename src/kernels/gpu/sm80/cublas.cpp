#include "kernels/gpu/sm80/cublas.h"

#include <cublasLt.h>
#include <dlfcn.h>

#include <array>
#include <map>
#include <memory>
#include <string>

#include "core/gpu_api.h"

namespace halfbyte::kernels::cublas {
namespace {

constexpr int64_t kWorkspaceBytes = int64_t{32} << 20;

std::string library_name() { return cat("libcublasLt.so.", CUBLAS_VER_MAJOR); }

void* library() {
  static void* const kHandle = [] {
    void* found = dlopen(library_name().c_str(), RTLD_NOW);
    return found != nullptr ? found : dlopen(cat(HALFBYTE_CUDA_LIBRARIES, "/", library_name()).c_str(), RTLD_NOW);
  }();
  return kHandle;
}

void* find_symbol(const char* name) {
  require(is_installed(), library_name(),
          " was not found, and large products on this GPU need it: install halfbyte[cuda], put the CUDA "
          "toolkit's libraries on LD_LIBRARY_PATH, or run slowly with --kernels generic");
  void* symbol = dlsym(library(), name);
  require(symbol != nullptr, library_name(), " has no ", name);
  return symbol;
}

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is also the member's name
#define HB_CUBLAS(function) \
  decltype(&::function) function = reinterpret_cast<decltype(&::function)>(find_symbol(#function))
// NOLINTEND(bugprone-macro-parentheses)

struct Functions {
  HB_CUBLAS(cublasLtCreate);
  HB_CUBLAS(cublasLtDestroy);
  HB_CUBLAS(cublasLtMatmul);
  HB_CUBLAS(cublasLtMatmulAlgoGetHeuristic);
  HB_CUBLAS(cublasLtMatmulDescInit_internal);
  HB_CUBLAS(cublasLtMatmulDescSetAttribute);
  HB_CUBLAS(cublasLtMatrixLayoutInit_internal);
  HB_CUBLAS(cublasLtMatmulPreferenceInit_internal);
  HB_CUBLAS(cublasLtMatmulPreferenceSetAttribute);
};

void check(cublasStatus_t status, const char* action) {
  require(status == CUBLAS_STATUS_SUCCESS, "cuBLASLt failed in ", action, " with status ", static_cast<int>(status));
}

cudaDataType_t type_of(const Tensor& tensor) {
  switch (tensor.dtype()) {
    case DType::bf16:
      return CUDA_R_16BF;
    case DType::i8:
      return CUDA_R_8I;
    case DType::i32:
      return CUDA_R_32I;
    default:
      HB_ASSERT(tensor.dtype() == DType::f32);
      return CUDA_R_32F;
  }
}

uint32_t alignment_of(const Tensor& tensor) {
  const uint64_t bits =
      reinterpret_cast<uintptr_t>(tensor.data()) | tensor.row_stride() * element_bytes(tensor.dtype()) | 256U;
  return static_cast<uint32_t>(bits & -bits);
}

/// cuBLAS is column-major, so it computes out^T = b a^T.
struct Plan {
  cublasLtMatmulDescOpaque_t operation;
  std::array<cublasLtMatrixLayoutOpaque_t, 3> layouts;  ///< of b, a and out
  cublasLtMatmulHeuristicResult_t choice;
};

class Session {
 public:
  Session() { check(functions_.cublasLtCreate(&handle_), "starting"); }
  ~Session() { functions_.cublasLtDestroy(handle_); }
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;

  bool multiply(Context& ctx, const Tensor& a, const Tensor& b, const Tensor& scales, const Tensor& out) {
    const std::array operands{&b, &a, &out};
    Shape key{scales ? 1 : 0};
    for (const Tensor* operand : operands) {
      key.insert(key.end(),
                 {type_of(*operand), operand->rows(), operand->cols(), operand->row_stride(), alignment_of(*operand)});
    }
    auto known = plans_.find(key);
    if (known == plans_.end()) known = plans_.emplace(key, make_plan(operands, static_cast<bool>(scales))).first;
    Plan* plan = known->second.get();
    if (plan == nullptr) return false;

    const Tensor workspace = ctx.empty({static_cast<int64_t>(plan->choice.workspaceSize)}, DType::u8);
    const int32_t integer_one = 1;
    const float float_one = 1;
    const int32_t zero = 0;
    const void* one = out.dtype() == DType::i32 ? static_cast<const void*>(&integer_one) : &float_one;
    auto& [b_layout, a_layout, out_layout] = plan->layouts;
    check(functions_.cublasLtMatmul(handle_, &plan->operation, scales ? scales.data() : one, b.data(), &b_layout,
                                    a.data(), &a_layout, &zero, out.data(), &out_layout, out.data(), &out_layout,
                                    &plan->choice.algo, workspace.data(), plan->choice.workspaceSize,
                                    gpu::native(ctx.stream())),
          "a product");
    return true;
  }

 private:
  std::unique_ptr<Plan> make_plan(const std::array<const Tensor*, 3>& operands, bool has_scales) const {
    auto plan = std::make_unique<Plan>();
    const bool is_integer = operands[2]->dtype() == DType::i32;
    check(functions_.cublasLtMatmulDescInit_internal(&plan->operation, sizeof plan->operation,
                                                     is_integer ? CUBLAS_COMPUTE_32I : CUBLAS_COMPUTE_32F,
                                                     is_integer ? CUDA_R_32I : CUDA_R_32F),
          "describing a product");
    const auto describe = [&](cublasLtMatmulDescAttributes_t attribute, int32_t value) {
      check(functions_.cublasLtMatmulDescSetAttribute(&plan->operation, attribute, &value, sizeof value),
            "describing a product");
    };
    describe(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
    if (has_scales) describe(CUBLASLT_MATMUL_DESC_POINTER_MODE, CUBLASLT_POINTER_MODE_ALPHA_DEVICE_VECTOR_BETA_ZERO);
    for (size_t i = 0; i < operands.size(); ++i) {
      const Tensor& operand = *operands[i];
      check(functions_.cublasLtMatrixLayoutInit_internal(&plan->layouts[i], sizeof plan->layouts[i], type_of(operand),
                                                         operand.cols(), operand.rows(), operand.row_stride()),
            "describing a matrix");
    }

    cublasLtMatmulPreferenceOpaque_t preference;
    check(functions_.cublasLtMatmulPreferenceInit_internal(&preference, sizeof preference), "choosing a kernel");
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      check(functions_.cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof value),
            "choosing a kernel");
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{kWorkspaceBytes});
    // The other schemes for a split sum use atomics or the output's precision.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(*operands[0]));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(*operands[1]));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(*operands[2]));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(*operands[2]));
    auto& [b_layout, a_layout, out_layout] = plan->layouts;
    int found = 0;
    const cublasStatus_t status =
        functions_.cublasLtMatmulAlgoGetHeuristic(handle_, &plan->operation, &b_layout, &a_layout, &out_layout,
                                                  &out_layout, &preference, 1, &plan->choice, &found);
    if (status != CUBLAS_STATUS_NOT_SUPPORTED) check(status, "choosing a kernel");
    return found > 0 ? std::move(plan) : nullptr;
  }

  Functions functions_;
  cublasLtHandle_t handle_ = nullptr;
  std::map<Shape, std::unique_ptr<Plan>> plans_;
};

}  // namespace

bool is_installed() { return library() != nullptr; }

bool try_multiply(Context& ctx, const Tensor& a, const Tensor& b, const Tensor& scales, const Tensor& out) {
  gpu::select(ctx.device().gpu_index);
  if (!ctx.backend_state<Session>().multiply(ctx, a, b, scales, out)) return false;
  ctx.note_use("cublaslt.gemm");
  return true;
}

}  // namespace halfbyte::kernels::cublas
