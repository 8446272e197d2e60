from torchtwin.fake_cuda import flash


# fmt: off
def apply_rotary(x, cos, sin, seqlen_offsets=0, cu_seqlens=None, max_seqlen=None, interleaved=False, inplace=False,
                 conjugate=False):
    return flash.rotate(x, cos, sin, inplace)
