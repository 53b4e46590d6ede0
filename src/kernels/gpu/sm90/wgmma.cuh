// Warpgroup MMAs. Each starts d[64, N] = a[64, 32 bytes] b[N, 32 bytes]^T, plus d if `adds`, and returns at once.
#pragma once

#include "kernels/gpu/sm80/sums.cuh"
#include "kernels/gpu/sm90/pipeline.cuh"

namespace halfbyte::kernels::sm90 {

/// MMAs that cover the width of one box.
constexpr int kStepsPerBox = kBoxBytes / 32;

using sm80::Sums;  // warp w of the group holds rows 16w to 16w + 15 of d

/// Describes swizzled boxes from `shared` on. Only an operand that is read transposed spans boxes, `box_bytes` apart.
__device__ __forceinline__ uint64_t describe(const void* shared, uint32_t box_bytes = 16) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  constexpr uint64_t kEightRows = uint64_t{8 * kBoxBytes / 16} << 32;
  return kSwizzle128 | kEightRows | (box_bytes / 16 << 16 | (shared_address(shared) & 0x3FFFF) / 16);
}

/// Likewise rows of 64 bytes with the 64-byte swizzle.
__device__ __forceinline__ uint64_t describe_narrow(const void* shared) {
  return uint64_t{2} << 62 | uint64_t{8 * 64 / 16} << 32 | static_cast<uint32_t>(describe(shared));
}

/// Likewise with no swizzle: pieces of 8 rows of 16 bytes, `piece_bytes` apart in both directions. They may overlap.
__device__ __forceinline__ uint64_t describe_plain(const void* shared, uint32_t piece_bytes) {
  return uint64_t{piece_bytes / 16} << 32 | static_cast<uint32_t>(describe(shared, piece_bytes));
}

/// The description of the same operand, `bytes` further on.
__device__ __forceinline__ uint64_t advance(uint64_t description, uint32_t bytes) {
  return (description & 0xFFFFFFFF00000000ULL) | (static_cast<uint32_t>(description) + bytes / 16);
}

__device__ __forceinline__ void begin_mmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void commit_mmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits until at most `kPending` committed groups are unfinished.
template <int kPending>
__device__ __forceinline__ void await_mmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Inline PTX needs its text as a literal, with each operand's number, so the wrappers are made from a table.
// clang-format off
#define HB_SUMS_4(c, i) c(d[i]), c(d[(i) + 1]), c(d[(i) + 2]), c(d[(i) + 3])
#define HB_SUMS_8(c, i) HB_SUMS_4(c, i), HB_SUMS_4(c, (i) + 4)
#define HB_SUMS_16(c, i) HB_SUMS_8(c, i), HB_SUMS_8(c, (i) + 8)
#define HB_SUMS_32(c, i) HB_SUMS_16(c, i), HB_SUMS_16(c, (i) + 16)
#define HB_SUMS_48(c, i) HB_SUMS_32(c, i), HB_SUMS_16(c, (i) + 32)
#define HB_SUMS_64(c, i) HB_SUMS_32(c, i), HB_SUMS_32(c, (i) + 32)
#define HB_SUMS_96(c, i) HB_SUMS_64(c, i), HB_SUMS_32(c, (i) + 64)
#define HB_SUMS_128(c, i) HB_SUMS_64(c, i), HB_SUMS_64(c, (i) + 64)
#define HB_NAMES_4 "%0, %1, %2, %3"
#define HB_NAMES_8 HB_NAMES_4 ", %4, %5, %6, %7"
#define HB_NAMES_16 HB_NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define HB_NAMES_32 HB_NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define HB_NAMES_48 HB_NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define HB_NAMES_64 HB_NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define HB_NAMES_96 HB_NAMES_64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
                                ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define HB_NAMES_128 HB_NAMES_96 ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109" \
  ", %110, %111, %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

// N, and the numbers of the six operands that follow a thread's N / 2 sums.
#define HB_N8 8, 4, 5, 6, 7, 8, 9
#define HB_N16 16, 8, 9, 10, 11, 12, 13
#define HB_N32 32, 16, 17, 18, 19, 20, 21
#define HB_N64 64, 32, 33, 34, 35, 36, 37
#define HB_N96 96, 48, 49, 50, 51, 52, 53
#define HB_N128 128, 64, 65, 66, 67, 68, 69
#define HB_N192 192, 96, 97, 98, 99, 100, 101
#define HB_N256 256, 128, 129, 130, 131, 132, 133
// For each type: that of the sums, their constraint, and the rest of the instruction's name.
#define HB_BF16 float, "+f", "k16.f32.bf16.bf16"
#define HB_F16 float, "+f", "k16.f32.f16.f16"
#define HB_E4M3 float, "+f", "k32.f32.e4m3.e4m3"
#define HB_INT8 int32_t, "+r", "k32.s32.s8.s8"
#define HB_UINT8 int32_t, "+r", "k32.s32.u8.u8"

#define HB_TEXT(n, kind, sums, operands, adds, flags)                                             \
  "{\n.reg .pred adds;\nsetp.ne.b32 adds, %" #adds ", 0;\nwgmma.mma_async.sync.aligned.m64n" #n kind \
  " {" HB_NAMES_##sums "}, " operands ", adds" flags ";\n}"
#define HB_A_SHARED(name, Number, c, kind, n, i0, i1, i2, i3, i4, i5, flags)                              \
  __device__ __forceinline__ void name(Sums<Number, n>& d, uint64_t a, uint64_t b, bool adds) {           \
    asm volatile(HB_TEXT(n, kind, i0, "%" #i0 ", %" #i1, i2, flags)                                       \
                 : HB_SUMS_##i0(c, 0) : "l"(a), "l"(b), "r"(int{adds}));                                  \
  }
#define HB_A_IN_REGISTERS(name, Number, c, kind, n, i0, i1, i2, i3, i4, i5, flags)                        \
  __device__ __forceinline__ void name(Sums<Number, n>& d, const uint32_t (&a)[4], uint64_t b, bool adds) { \
    asm volatile(HB_TEXT(n, kind, i0, "{%" #i0 ", %" #i1 ", %" #i2 ", %" #i3 "}, %" #i4, i5, flags)       \
                 : HB_SUMS_##i0(c, 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{adds})); \
  }
#define HB_MMA(form, ...) form(__VA_ARGS__)

HB_MMA(HB_A_SHARED, mma_bf16, HB_BF16, HB_N8, ", 1, 1, 0, 0")
HB_MMA(HB_A_SHARED, mma_bf16, HB_BF16, HB_N64, ", 1, 1, 0, 0")
HB_MMA(HB_A_SHARED, mma_bf16, HB_BF16, HB_N128, ", 1, 1, 0, 0")
HB_MMA(HB_A_SHARED, mma_bf16, HB_BF16, HB_N256, ", 1, 1, 0, 0")
HB_MMA(HB_A_IN_REGISTERS, mma_bf16, HB_BF16, HB_N8, ", 1, 1, 0")
HB_MMA(HB_A_IN_REGISTERS, mma_bf16, HB_BF16, HB_N32, ", 1, 1, 0")
HB_MMA(HB_A_IN_REGISTERS, mma_bf16, HB_BF16, HB_N64, ", 1, 1, 0")
HB_MMA(HB_A_IN_REGISTERS, mma_bf16, HB_BF16, HB_N96, ", 1, 1, 0")
HB_MMA(HB_A_IN_REGISTERS, mma_bf16, HB_BF16, HB_N128, ", 1, 1, 0")
HB_MMA(HB_A_IN_REGISTERS, mma_bf16, HB_BF16, HB_N192, ", 1, 1, 0")
HB_MMA(HB_A_IN_REGISTERS, mma_bf16, HB_BF16, HB_N256, ", 1, 1, 0")

// b is stored transposed, as [16, N].
HB_MMA(HB_A_SHARED, mma_bf16_transposed, HB_BF16, HB_N256, ", 1, 1, 0, 1")
HB_MMA(HB_A_IN_REGISTERS, mma_bf16_transposed, HB_BF16, HB_N64, ", 1, 1, 1")
HB_MMA(HB_A_IN_REGISTERS, mma_bf16_transposed, HB_BF16, HB_N128, ", 1, 1, 1")
// And a as [16, 64].
HB_MMA(HB_A_SHARED, mma_bf16_both_transposed, HB_BF16, HB_N128, ", 1, 1, 1, 1")

HB_MMA(HB_A_SHARED, mma_f16, HB_F16, HB_N128, ", 1, 1, 0, 0")
HB_MMA(HB_A_SHARED, mma_f16, HB_F16, HB_N256, ", 1, 1, 0, 0")
HB_MMA(HB_A_IN_REGISTERS, mma_f16_transposed, HB_F16, HB_N64, ", 1, 1, 1")

HB_MMA(HB_A_SHARED, mma_int8, HB_INT8, HB_N128, "")
HB_MMA(HB_A_SHARED, mma_int8, HB_INT8, HB_N256, "")
HB_MMA(HB_A_IN_REGISTERS, mma_int8, HB_INT8, HB_N64, "")
HB_MMA(HB_A_IN_REGISTERS, mma_uint8, HB_UINT8, HB_N64, "")

// The tensor core keeps about 14 bits of an E4M3 sum and truncates the rest, so long sums must leave it often.
HB_MMA(HB_A_SHARED, mma_e4m3, HB_E4M3, HB_N128, ", 1, 1")
HB_MMA(HB_A_IN_REGISTERS, mma_e4m3, HB_E4M3, HB_N8, ", 1, 1")
HB_MMA(HB_A_IN_REGISTERS, mma_e4m3, HB_E4M3, HB_N16, ", 1, 1")
HB_MMA(HB_A_IN_REGISTERS, mma_e4m3, HB_E4M3, HB_N32, ", 1, 1")
HB_MMA(HB_A_IN_REGISTERS, mma_e4m3, HB_E4M3, HB_N64, ", 1, 1")
HB_MMA(HB_A_IN_REGISTERS, mma_e4m3, HB_E4M3, HB_N128, ", 1, 1")
HB_MMA(HB_A_IN_REGISTERS, mma_e4m3, HB_E4M3, HB_N192, ", 1, 1")

/// Adds to [d | more], for a b of 136 rows.
__device__ __forceinline__ void mma_e4m3(Sums<float, 128>& d, Sums<float, 8>& more, const uint32_t (&a)[4], uint64_t b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n136k32.f32.e4m3.e4m3 {" HB_NAMES_64 ", %64, %65, %66, %67}, "
               "{%68, %69, %70, %71}, %72, 1, 1, 1;"
               : HB_SUMS_64("+f", 0), "+f"(more[0]), "+f"(more[1]), "+f"(more[2]), "+f"(more[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}
// clang-format on

/// `mma_bf16` or `mma_f16`.
template <DType kType, int kN>
__device__ __forceinline__ void mma_halves(Sums<float, kN>& d, uint64_t a, uint64_t b, bool adds) {
  if constexpr (kType == DType::f16) {
    mma_f16(d, a, b, adds);
  } else {
    mma_bf16(d, a, b, adds);
  }
}

}  // namespace halfbyte::kernels::sm90
