"""A pytest plugin: the kernels take their AVX-512 path, with its two instructions spelt out.

It takes a minute and a half, so run it after changing the kernels on a processor with AVX2 alone:

    XDG_CACHE_HOME=$(mktemp -d) PYTHONPATH=tests/xpu-gen pytest -p emulated_avx512 \\
        tests/xpu-gen/test_kernels.py -k "not other_path and not batch and not auto"
"""

from llvmlite import ir

from edgewise_xpu_gen.native import processor, simd

real_call = simd.call


def summed_products(b, x, y, bits, extend_x):
    count, share = 512 // bits, 32 // bits
    narrow, wide = ir.VectorType(ir.IntType(bits), count), ir.VectorType(simd.I32, count)
    products = b.mul(extend_x(b.bitcast(x, narrow), wide), b.sext(b.bitcast(y, narrow), wide))
    lanes = ir.VectorType(simd.I32, 16)
    total = simd.filled(lanes, 0)
    for first in range(share):
        picked = lanes(list(range(first, count, share)))
        total = b.add(total, b.shuffle_vector(products, products, picked))
    return total


def call(b, name, result, *arguments):
    if name == "llvm.x86.avx512.vpdpbusd.512":
        return b.add(arguments[0], summed_products(b, *arguments[1:], 8, b.zext))
    if name == "llvm.x86.avx512.pmaddw.d.512":
        return summed_products(b, *arguments, 16, b.sext)
    return real_call(b, name, result, *arguments)


simd.call, processor.vector_path = call, lambda: "avx512"
