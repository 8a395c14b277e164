"""PTX instructions, for kernels in which every tensor has one element per thread. A word is an int32.

Those that touch memory or other lanes are impure, so that the compiler keeps them in order.
"""

import triton
import triton.language as tl


@triton.jit
def load(at, valid):  # type: ignore[no-untyped-def]
    """16 bytes as four words, which are 0 where not valid."""
    return tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.b32 p, $5, 0; mov.b32 $0, 0; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0;"
        " @p ld.global.v4.b32 {$0, $1, $2, $3}, [$4]; }", "=&r,=&r,=&r,=&r,l,r",
        [at.to(tl.int64), valid.to(tl.int32)], (tl.int32, tl.int32, tl.int32, tl.int32), False, 1,
    )  # fmt: skip


@triton.jit
def prefetch(at, valid):  # type: ignore[no-untyped-def]
    """Into L2."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; }", "=r,l,r",
        [at.to(tl.int64), valid.to(tl.int32)], tl.int32, False, 1,
    )  # fmt: skip


@triton.jit
def allocate_shared(thread, BYTES: tl.constexpr):  # type: ignore[no-untyped-def]
    """The address of so much static shared memory."""
    return tl.inline_asm_elementwise(
        "{ .shared .align 16 .b8 ring[$2]; mov.u32 $0, ring; }",
        "=r,r,n",
        [thread, thread * 0 + BYTES],
        tl.int32,
        False,
        1,
    )


@triton.jit
def copy_async(shared, at, valid, BYTES: tl.constexpr):  # type: ignore[no-untyped-def]
    """Starts to copy 4 or 16 bytes to shared memory, or zeros where not valid."""
    COPY: tl.constexpr = (
        "cp.async.cg.shared.global.L2::128B [$1], [$2], 16, $3;" if BYTES == 16 else
        "cp.async.ca.shared.global [$1], [$2], 4, $3;"
    )  # fmt: skip
    tl.inline_asm_elementwise(
        COPY, "=r,r,l,r", [shared, at.to(tl.int64), tl.where(valid, BYTES, 0)], tl.int32, False, 1
    )


@triton.jit
def commit_copies():  # type: ignore[no-untyped-def]
    tl.inline_asm_elementwise("cp.async.commit_group;", "=r", [], tl.int32, False, 1)


@triton.jit
def await_copies(PENDING: tl.constexpr):  # type: ignore[no-untyped-def]
    """Until only so many of this thread's committed groups are unfinished."""
    tl.inline_asm_elementwise("cp.async.wait_group $1;", "=r,n", [tl.full((), PENDING, tl.int32)], tl.int32, False, 1)


@triton.jit
def load_shared(shared):  # type: ignore[no-untyped-def]
    return tl.inline_asm_elementwise(
        "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];", "=r,=r,=r,=r,r", [shared],
        (tl.int32, tl.int32, tl.int32, tl.int32), False, 1,
    )  # fmt: skip


@triton.jit
def shuffle(value, lane):  # type: ignore[no-untyped-def]
    """That lane's float."""
    return tl.inline_asm_elementwise(
        "shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "=f,f,r", [value, lane], tl.float32, False, 1
    )


@triton.jit
def warp_max(word):  # type: ignore[no-untyped-def]
    return tl.inline_asm_elementwise("redux.sync.max.s32 $0, $1, -1;", "=r,r", [word], tl.int32, False, 1)


@triton.jit
def permute(a, b, SELECTOR: tl.constexpr):  # type: ignore[no-untyped-def]
    """Picks four of the two words' bytes."""
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, a * 0 + SELECTOR], tl.int32, True, 1
    )


@triton.jit
def broadcast_half2(value):  # type: ignore[no-untyped-def]
    """A word that holds the value twice, in FP16."""
    return tl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $1, $1;", "=r,f", [value], tl.int32, True, 1)


@triton.jit
def mul_half2(a, b):  # type: ignore[no-untyped-def]
    return tl.inline_asm_elementwise("mul.rn.f16x2 $0, $1, $2;", "=r,r,r", [a, b], tl.int32, True, 1)


@triton.jit
def max_abs_half2(a, b):  # type: ignore[no-untyped-def]
    """The larger of a, which is not negative, and b's magnitude."""
    return tl.inline_asm_elementwise("abs.f16x2 $0, $2; max.f16x2 $0, $0, $1;", "=&r,r,r", [a, b], tl.int32, True, 1)


@triton.jit
def widen_fp8(word, NATIVE: tl.constexpr):  # type: ignore[no-untyped-def]
    """Four FP8 codes as two words of FP16. They are divided by 256, unless a NATIVE instruction converts them."""
    if NATIVE:
        first, second = tl.inline_asm_elementwise(
            "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b; }",
            "=r,=r,r", [word], (tl.int32, tl.int32), True, 1,
        )  # fmt: skip
    else:  # Each code's sign fills the byte above it. Of that, the mask 0xBF80 keeps the highest bit.
        first = (permute(word, word, 0x9180) << 7) & -0x407F4080
        second = (permute(word, word, 0xB3A2) << 7) & -0x407F4080
    return first, second


@triton.jit
def mma(sums, a0, a1, a2, a3, b0, b1):  # type: ignore[no-untyped-def]
    """m16n8k16 in FP16. Lanes 4g to 4g + 3 hold rows g and g + 8 of A and of the sums, and column g of B."""
    return tl.inline_asm_elementwise(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9},"
        " {$10, $11, $12, $13};",
        "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f", [a0, a1, a2, a3, b0, b1, sums[0], sums[1], sums[2], sums[3]],
        (tl.float32, tl.float32, tl.float32, tl.float32), True, 1,
    )  # fmt: skip


@triton.jit
def store(at, a, b, c, d, valid):  # type: ignore[no-untyped-def]
    """Four floats. Inductor does not see this write, so its kernel must also `tl.store` to that buffer."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.b32 p, $6, 0; @p st.global.v4.f32 [$1], {$2, $3, $4, $5}; }", "=r,l,f,f,f,f,r",
        [at.to(tl.int64), a, b, c, d, valid.to(tl.int32)], tl.int32, False, 1,
    )  # fmt: skip


@triton.jit
def pack_half2(low, high):  # type: ignore[no-untyped-def]
    return tl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $2, $1;", "=r,f,f", [low, high], tl.int32, True, 1)


@triton.jit
def unpack_half2(word):  # type: ignore[no-untyped-def]
    return tl.inline_asm_elementwise(
        "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }", "=f,=f,r", [word],
        (tl.float32, tl.float32), True, 1,
    )  # fmt: skip
