#include "kernels/gpu/hip/hipblas.h"

#include <dlfcn.h>

#include <algorithm>

#include "core/gpu_api.h"
#include "kernels/backend.h"

namespace halfbyte::kernels::hipblas {
namespace {

// The part of the binary interface that is used, which versions 2 and 3 share. Its enumerations are ints.
using Handle = void*;
using Create = int(Handle*);
using Destroy = int(Handle);
using SetStream = int(Handle, hipStream_t);
using SetAtomicsMode = int(Handle, int);
using GemmEx = int(Handle, int a_order, int b_order, int m, int n, int k, const void* alpha, const void* a, int a_type,
                   int a_stride, const void* b, int b_type, int b_stride, const void* beta, void* c, int c_type,
                   int c_stride, int compute_type, int algorithm);

constexpr int kSuccess = 0, kNotSupported = 7;
constexpr int kAsStored = 111, kTransposed = 112;
constexpr int kF32 = 0, kI8 = 3, kI32 = 10, kBf16 = 14;
constexpr int kComputeF32 = 2, kComputeI32 = 9;
constexpr int kNoAtomics = 0;
constexpr int kDefaultAlgorithm = 160;

struct Release {
  int major = 0;
  void* library = nullptr;
};

/// The release that goes with the running HIP. Another would bring a second runtime, which knows none of our streams.
Release find_release() {
  int runtime = 0;
  gpu::check(hipRuntimeGetVersion(&runtime), "asking for the runtime's version");
  const int rocm = runtime / 10'000'000;
  if (rocm < 6) return {};
  const int major = rocm == 6 ? 2 : 3;
  const std::string name = cat("libhipblas.so.", major);
  void* found = dlopen(name.c_str(), RTLD_NOW);
  return {major, found != nullptr ? found : dlopen(cat(HALFBYTE_HIP_LIBRARIES, "/", name).c_str(), RTLD_NOW)};
}

const Release& release() {
  static const Release kRelease = find_release();
  return kRelease;
}

template <class Function>
Function* find(const char* name) {
  void* symbol = dlsym(release().library, name);
  require(symbol != nullptr, "the library has no ", name);
  return reinterpret_cast<Function*>(symbol);
}

void check(int status, const char* action) {
  require(status == kSuccess, "hipBLAS gave status ", status, " in ", action);
}

int type_of(const Tensor& tensor) {
  if (tensor.dtype() == DType::i8) return kI8;
  if (tensor.dtype() == DType::i32) return kI32;
  return tensor.dtype() == DType::bf16 ? kBf16 : kF32;
}

class Session {
 public:
  explicit Session(const gpu::Stream& stream) {
    Handle created = nullptr;
    check(find<Create>("hipblasCreate")(&created), "starting");
    handle_.reset(created);
    check(find<SetStream>("hipblasSetStream")(created, gpu::native(stream)), "taking a stream");
    // Results must repeat.
    check(find<SetAtomicsMode>("hipblasSetAtomicsMode")(created, kNoAtomics), "turning atomics off");
  }

  /// hipBLAS is column-major, so it computes sums^T = b a^T.
  bool multiply(const Tensor& a, const Tensor& b, const Tensor& sums) const {
    const bool is_integer = sums.dtype() == DType::i32;
    const int32_t integer_one = 1;
    const float float_one = 1;
    const int32_t zero = 0;
    const auto narrow = [](int64_t size) { return static_cast<int>(size); };
    const int status =
        gemm_(handle_.get(), kTransposed, kAsStored, narrow(b.rows()), narrow(a.rows()), narrow(a.cols()),
              is_integer ? static_cast<const void*>(&integer_one) : &float_one, b.data(), type_of(b),
              narrow(b.row_stride()), a.data(), type_of(a), narrow(a.row_stride()), &zero, sums.data(), type_of(sums),
              narrow(sums.row_stride()), is_integer ? kComputeI32 : kComputeF32, kDefaultAlgorithm);
    if (status != kNotSupported) check(status, "a GEMM");
    return status == kSuccess;
  }

 private:
  // In version 2 the plain name takes older enumerations.
  GemmEx* gemm_ = find<GemmEx>(release().major == 2 ? "hipblasGemmEx_v2" : "hipblasGemmEx");
  std::unique_ptr<void, Destroy*> handle_{nullptr, find<Destroy>("hipblasDestroy")};
};

struct State {
  std::unique_ptr<Session> session;
  bool has_failed = false;
};

}  // namespace

std::string version() { return release().library != nullptr ? cat(release().major) : ""; }

bool try_multiply(Context& ctx, const Tensor& a, const Tensor& b, const Tensor& sums) {
  auto& state = ctx.backend_state<State>();
  const int64_t largest = std::max({a.rows(), b.rows(), a.row_stride(), b.row_stride(), sums.row_stride()});
  if (release().library == nullptr || state.has_failed || a.dtype() != b.dtype() || largest > INT32_MAX) return false;
  gpu::select(ctx.device().gpu_index);
  try {
    if (!state.session) state.session = std::make_unique<Session>(ctx.stream());
    if (!state.session->multiply(a, b, sums)) return false;
  } catch (const Error& error) {
    fall_back(ctx, "hipBLAS", error.what(), "halfbyte's own GEMM");
    state.has_failed = true;
    return false;
  }
  ctx.note_use("hipblas.gemm");
  return true;
}

}  // namespace halfbyte::kernels::hipblas
