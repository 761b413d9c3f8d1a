// scaled_dot_product_attention, which is always one fused kernel on the NPU.
#pragma once

#include <ATen/NativeFunctions.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/native/transformers/attention.h>

#include "devices.h"

namespace mc2emu {

// Where the CPU's fused kernel does not take a call, Python runs torch's formula as one kernel.
inline at::Tensor attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                            const std::optional<at::Tensor>& mask, double p, bool is_causal,
                            std::optional<double> scale, bool enable_gqa) {
  const bool may_fuse = at::globalContext().userEnabledFlashSDP() && !function_name &&
                        !at::areAnyTensorSubclassLike({query, key, value});
  const auto choose = &at::native::_fused_sdp_choice_cpp;
  if (!may_fuse || choose(query, key, value, mask, p, is_causal, scale, enable_gqa) !=
                       int64_t(at::SDPBackend::math))
    return at::native::scaled_dot_product_attention(query, key, value, mask, p, is_causal, scale,
                                                    enable_gqa);
  return ask_python<at::Tensor, const at::Tensor&, const at::Tensor&, const at::Tensor&,
                    const std::optional<at::Tensor>&>("mc2emu::attention", query, key, value, mask,
                                                      p, is_causal, scale, enable_gqa);
}

}  // namespace mc2emu
