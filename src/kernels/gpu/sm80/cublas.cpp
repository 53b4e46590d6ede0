#include "kernels/gpu/sm80/cublas.h"

#include <cublasLt.h>
#include <dlfcn.h>

#include <array>
#include <map>
#include <memory>
#include <string>

#include "core/gpu_api.h"
#include "core/out_of_memory.h"
#include "kernels/backend.h"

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

void require_installed() {
  require(is_installed(), library_name(),
          " was not found, and large GEMMs on this GPU need it: install halfbyte[cuda], put the CUDA "
          "toolkit's libraries on LD_LIBRARY_PATH, or run slowly with --kernels generic");
}

void* find_symbol(const char* name) {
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
  HB_CUBLAS(cublasLtGetStatusString);
  HB_CUBLAS(cublasLtMatmul);
  HB_CUBLAS(cublasLtMatmulAlgoGetHeuristic);
  HB_CUBLAS(cublasLtMatmulDescInit_internal);
  HB_CUBLAS(cublasLtMatmulDescSetAttribute);
  HB_CUBLAS(cublasLtMatrixLayoutInit_internal);
  HB_CUBLAS(cublasLtMatmulPreferenceInit_internal);
  HB_CUBLAS(cublasLtMatmulPreferenceSetAttribute);
};

cudaDataType_t type_of(const Tensor& tensor) {
  switch (tensor.dtype()) {
    case DType::bf16:
      return CUDA_R_16BF;
    case DType::i8:
      return CUDA_R_8I;
    case DType::u8:
      return CUDA_R_4F_E2M1;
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

/// out = alpha a b^T + beta out. Matrices of u8 hold two FP4 codes to a byte, and have block scales.
struct Call {
  const Tensor& a;
  const Tensor& b;
  const Tensor& out;
  cublasLtPointerMode_t pointer_mode;
  const void* alpha;
  const void* beta;
  const void* a_block_scales = nullptr;
  const void* b_block_scales = nullptr;

  /// cuBLAS is column-major, so it computes out^T = b a^T: its A is our b.
  std::array<const Tensor*, 3> matrices() const { return {&b, &a, &out}; }
};

struct Plan {
  cublasLtMatmulDescOpaque_t operation;
  std::array<cublasLtMatrixLayoutOpaque_t, 3> layouts;  ///< of `Call::matrices`
  cublasLtMatmulHeuristicResult_t choice;
};

class Session {
 public:
  Session() { check(functions_.cublasLtCreate(&handle_), "starting"); }
  ~Session() { functions_.cublasLtDestroy(handle_); }
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;

  /// False, having done nothing, if the library has no kernel for the call.
  bool multiply(Context& ctx, const Call& call) {
    Plan* plan = plan_for(call);
    if (plan == nullptr) return false;
    point_at_block_scales(*plan, call);
    const Tensor workspace = ctx.empty({static_cast<int64_t>(plan->choice.workspaceSize)}, DType::u8);
    auto& [b_layout, a_layout, out_layout] = plan->layouts;
    check(functions_.cublasLtMatmul(handle_, &plan->operation, call.alpha, call.b.data(), &b_layout, call.a.data(),
                                    &a_layout, call.beta, call.out.data(), &out_layout, call.out.data(), &out_layout,
                                    &plan->choice.algo, workspace.data(), plan->choice.workspaceSize,
                                    gpu::native(ctx.stream())),
          "a GEMM");
    return true;
  }

 private:
  void check(cublasStatus_t status, const char* action) const {
    if (status == CUBLAS_STATUS_SUCCESS) return;
    // A kernel that cannot be loaded for want of room fails under other names.
    int index = 0;
    gpu::check(cudaGetDevice(&index), "asking for the current GPU");
    if (status == CUBLAS_STATUS_ALLOC_FAILED || gpu::free_bytes(index) < kWorkspaceBytes)
      throw OutOfMemory(Device::gpu(index), cat("too little is free for cuBLASLt, which failed in ", action));
    fail("cuBLASLt failed in ", action, ": ", functions_.cublasLtGetStatusString(status));
  }

  Plan* plan_for(const Call& call) {
    Shape key{call.pointer_mode};
    for (const Tensor* matrix : call.matrices())
      key.insert(key.end(),
                 {type_of(*matrix), matrix->rows(), matrix->cols(), matrix->row_stride(), alignment_of(*matrix)});
    if (const auto known = plans_.find(key); known != plans_.end()) return known->second.get();
    auto plan = std::make_unique<Plan>();
    describe(*plan, call);
    if (!choose_kernel(*plan, call)) plan.reset();
    return plans_.emplace(key, std::move(plan)).first->second.get();
  }

  template <class Value>
  void set(Plan& plan, cublasLtMatmulDescAttributes_t attribute, Value value) const {
    check(functions_.cublasLtMatmulDescSetAttribute(&plan.operation, attribute, static_cast<const void*>(&value),
                                                    sizeof(Value)),
          "describing a GEMM");
  }

  void point_at_block_scales(Plan& plan, const Call& call) const {
    if (call.a_block_scales == nullptr) return;
    set(plan, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, call.b_block_scales);
    set(plan, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, call.a_block_scales);
  }

  void describe(Plan& plan, const Call& call) const {
    const bool is_integer = call.out.dtype() == DType::i32;
    check(functions_.cublasLtMatmulDescInit_internal(&plan.operation, sizeof plan.operation,
                                                     is_integer ? CUBLAS_COMPUTE_32I : CUBLAS_COMPUTE_32F,
                                                     is_integer ? CUDA_R_32I : CUDA_R_32F),
          "describing a GEMM");
    set<int32_t>(plan, CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
    set<int32_t>(plan, CUBLASLT_MATMUL_DESC_POINTER_MODE, call.pointer_mode);
    if (call.a_block_scales != nullptr) {
      set<int32_t>(plan, CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3);
      set<int32_t>(plan, CUBLASLT_MATMUL_DESC_B_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3);
    }
    // The choice of a kernel looks at these too.
    point_at_block_scales(plan, call);
    for (size_t i = 0; i < plan.layouts.size(); ++i) {
      const Tensor& matrix = *call.matrices()[i];
      const int64_t packing = matrix.dtype() == DType::u8 ? 2 : 1;  // cuBLAS counts codes, not bytes
      check(functions_.cublasLtMatrixLayoutInit_internal(&plan.layouts[i], sizeof plan.layouts[i], type_of(matrix),
                                                         matrix.cols() * packing, matrix.rows(),
                                                         matrix.row_stride() * packing),
            "describing a matrix");
    }
  }

  bool choose_kernel(Plan& plan, const Call& call) const {
    cublasLtMatmulPreferenceOpaque_t preference;
    check(functions_.cublasLtMatmulPreferenceInit_internal(&preference, sizeof preference), "choosing a kernel");
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      check(functions_.cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof value),
            "choosing a kernel");
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{kWorkspaceBytes});
    // The other schemes for a split sum use atomics or the output's precision.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(call.b));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(call.a));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(call.out));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(call.out));
    auto& [b_layout, a_layout, out_layout] = plan.layouts;
    int found = 0;
    const cublasStatus_t status = functions_.cublasLtMatmulAlgoGetHeuristic(
        handle_, &plan.operation, &b_layout, &a_layout, &out_layout, &out_layout, &preference, 1, &plan.choice, &found);
    if (status != CUBLAS_STATUS_NOT_SUPPORTED) check(status, "choosing a kernel");
    return found > 0;
  }

  Functions functions_;
  cublasLtHandle_t handle_ = nullptr;
  std::map<Shape, std::unique_ptr<Plan>> plans_;
};

Session& session_of(Context& ctx) {
  gpu::select(ctx.device().gpu_index);
  return ctx.backend_state<Session>();
}

}  // namespace

bool is_installed() { return library() != nullptr; }

std::string version() {
  if (!is_installed()) return {};
  const HB_CUBLAS(cublasLtGetVersion);
  const size_t number = cublasLtGetVersion();
  return cat(number / 10000, ".", number / 100 % 100, ".", number % 100);
}

bool try_multiply(Context& ctx, const Tensor& a, const Tensor& b, const Tensor& out) {
  require_installed();
  const int32_t integer_one = 1;
  const float float_one = 1;
  const int32_t zero = 0;
  const void* one = out.dtype() == DType::i32 ? static_cast<const void*>(&integer_one) : &float_one;
  try {
    if (!session_of(ctx).multiply(ctx, {a, b, out, CUBLASLT_POINTER_MODE_HOST, one, &zero})) return false;
  } catch (const OutOfMemory&) {
    throw;
  } catch (const Error& error) {
    fall_back(ctx, "a dense GEMM", error.what(), "the generic GEMM");
    return false;
  }
  ctx.note_use("cublaslt.gemm");
  return true;
}

void multiply_block_scaled(Context& ctx, const BlockScaled& x, const BlockScaled& w, const Tensor& sums) {
  require_installed();
  // Clearing beta here also keeps the library's kernel from starting early, before ours has written alpha.
  const Tensor beta = ctx.empty({1}, DType::f32);
  ctx.fill_zero(beta);
  const Call call{x.codes,
                  w.codes,
                  sums,
                  CUBLASLT_POINTER_MODE_DEVICE,
                  x.alpha.data(),
                  beta.data(),
                  x.block_scales.data(),
                  w.block_scales.data()};
  if (!session_of(ctx).multiply(ctx, call)) {
    fail("cuBLASLt ", version(), " has no FP4 kernel for ", x.codes.rows(), " rows, ", w.codes.rows(), " outputs and ",
         2 * w.codes.cols(), " inputs");
  }
  ctx.note_use("cublaslt.fp4_gemm");
}

}  // namespace halfbyte::kernels::cublas
