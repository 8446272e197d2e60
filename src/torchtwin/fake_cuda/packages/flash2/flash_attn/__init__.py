"""FlashAttention 2 on the fake GPU. Modules that are not here come from the real package, if it is installed."""

from pkgutil import extend_path

from .flash_attn_interface import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)

__path__ = extend_path(__path__, __name__)
__version__ = "2.8.3"
