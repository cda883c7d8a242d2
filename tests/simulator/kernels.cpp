// Arithmetic. Each of torch's CUDA kernels is replaced by its CPU kernel, which runs on the same
// bytes, in stream order. The host first tries the operator on dummies, which gives the shapes of
// the results and the errors that a real launch would raise at once.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/copy_native.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/native_batch_norm.h>
#include <ATen/ops/native_batch_norm_backward.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include "simulator.h"

namespace {
using at::Tensor;
using c10::IValue;
using c10::OperatorHandle;
using torch::jit::Stack;
using Change = std::function<Tensor(const Tensor&)>;

// A copy of the values, with every tensor in them changed.
Stack with_tensors(c10::ArrayRef<IValue> values, const Change& change) {
  Stack changed;
  for (const IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) {
      changed.emplace_back(change(value.toTensor()));
    } else if (value.isList()) {
      c10::impl::GenericList list(value.toList().elementType());
      for (IValue& item : with_tensors(value.toListRef(), change)) list.push_back(std::move(item));
      changed.emplace_back(list);
    } else {
      changed.push_back(value);
    }
  }
  return changed;
}

std::vector<Tensor> tensors_in(c10::ArrayRef<IValue> values) {
  std::vector<Tensor> found;
  with_tensors(values, [&](const Tensor& tensor) { return found.emplace_back(tensor); });
  return found;
}

// Shuts out autograd, autocast and Python, whatever the calling thread has turned on.
struct PlainDispatch : c10::impl::ForceDispatchKeyGuard {
  PlainDispatch()
      : ForceDispatchKeyGuard(
            c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
            c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView) {}
};

struct NoWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
  c10::WarningUtils::WarningHandlerGuard guard{this};
};

Tensor with_flags_of(const Tensor& model, Tensor tensor) {
  tensor._set_conj(model.is_conj());
  tensor._set_neg(model.is_neg());
  if (model.unsafeGetTensorImpl()->is_wrapped_number())
    tensor.unsafeGetTensorImpl()->set_wrapped_number(true);
  return tensor;
}

// What a kernel is given. It does not keep device memory alive, and takes host tensors by value.
Tensor argument(const Tensor& tensor) {
  PlainDispatch plain;
  if (!tensor.is_cuda()) return with_flags_of(tensor, tensor.clone());
  void* bytes = simulator::bytes_at(tensor.const_data_ptr());
  return with_flags_of(
      tensor, at::from_blob(bytes, tensor.sizes(), tensor.strides(), at::dtype(tensor.dtype())));
}

Tensor dummy(const Tensor& tensor, bool of_ones) {
  if (!tensor.is_cuda()) return argument(tensor);
  Tensor made = at::detail::empty_strided_cpu(tensor.sizes(), tensor.strides(), tensor.scalar_type());
  if (size_t bytes = made.storage().nbytes()) memset(made.data_ptr(), 0, bytes);
  if (of_ones) made.fill_(1);
  return with_flags_of(tensor, made);
}

Stack run_on_cpu(const OperatorHandle& op, Stack stack) {
  PlainDispatch plain;
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  return stack;
}

bool is_named(const OperatorHandle& op, std::initializer_list<std::string_view> prefixes) {
  std::string_view name = std::string_view(op.schema().name()).substr(strlen("aten::"));
  return std::ranges::any_of(prefixes, [&](auto prefix) { return name.starts_with(prefix); });
}

bool is_indexing(const OperatorHandle& op) {
  return op.schema().name() == "aten::index" || is_named(op, {"_index_put_impl_"});
}

// Whether the host needs the data to go on, and so waits for the stream.
bool synchronizes(const OperatorHandle& op, const Stack& inputs) {
  if (!is_indexing(op))
    return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
  bool is_masked_fill = is_named(op, {"_index_put"}) && inputs[2].toTensor().numel() == 1;
  return !is_masked_fill && std::ranges::any_of(tensors_in(inputs[1]), [](const Tensor& index) {
    return index.scalar_type() == at::kBool || index.scalar_type() == at::kByte;
  });
}

c10::Device common_device(const OperatorHandle& op, const Stack& inputs) {
  c10::Device device(c10::kCUDA, c10::cuda::current_device());
  for (const IValue& input : inputs)
    if (input.isDevice() && input.toDevice().has_index()) device = input.toDevice();
  auto tensors = tensors_in(inputs);
  if (auto first = std::ranges::find_if(tensors, &Tensor::is_cuda); first != tensors.end())
    device = first->device();
  for (size_t i = 0; i < inputs.size(); i++) {
    const c10::Argument& formal = op.schema().arguments()[i];
    bool is_written = formal.alias_info() && formal.alias_info()->isWrite();
    bool may_be_on_host = (is_indexing(op) && i == 1) || formal.name() == "scalars";
    for (const Tensor& tensor : tensors_in(inputs[i]))
      TORCH_CHECK(
          tensor.device() == device ||
              (tensor.is_cpu() && !is_written && (may_be_on_host || tensor.dim() == 0)),
          "Expected all tensors to be on the same device, but found at least two devices, ",
          device, " and ", tensor.device(), "!");
  }
  return device;
}

// A random kernel is a function of the CUDA generator's seed and offset, which it moves on. In a
// graph it reads both from device memory: "CUDA Graph-safe RNG states" in CUDAGeneratorImpl.h.
struct Randomness {
  int position = -1;
  at::PhiloxCudaState state;

  Randomness(const OperatorHandle& op, const Stack& inputs) {
    position = op.schema().argumentIndexWithName("generator").value_or(-1);
    if (position < 0) return;
    auto* generator = at::get_generator_or_default<at::CUDAGeneratorImpl>(
        inputs[position].toOptional<at::Generator>(), at::cuda::detail::getDefaultCUDAGenerator());
    std::lock_guard lock(generator->mutex_);
    state = generator->philox_cuda_state(4);
  }

  Stack seeded(Stack inputs) const {
    if (position < 0) return inputs;
    auto read = [&](at::PhiloxCudaState::Payload from) {
      return state.captured_ ? *(uint64_t*)simulator::bytes_at(from.ptr) : from.val;
    };
    uint64_t key[] = {read(state.seed_), read(state.offset_) + state.offset_intragraph_};
    inputs[position] = at::detail::createCPUGenerator(
        std::hash<std::string_view>()({(const char*)key, sizeof key}));
    return inputs;
  }
};

void launch(const OperatorHandle& op, Stack* stack) {
  size_t count = op.schema().arguments().size();
  Stack inputs = torch::jit::pop(*stack, count);
  c10::Device device = common_device(op, inputs);
  c10::cuda::CUDAGuard on_device(device);
  cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
  PlainDispatch plain;
  Randomness randomness(op, inputs);
  for (IValue& input : inputs)
    if (input.isDevice()) input = c10::Device(c10::kCPU);

  Stack dummies, results;
  auto rehearse = [&](const Change& stand_in) {
    dummies = with_tensors(inputs, stand_in);
    results = run_on_cpu(op, randomness.seeded(dummies));
  };
  if (synchronizes(op, inputs)) {
    C10_CUDA_CHECK(cudaStreamSynchronize(stream));
    rehearse([](const Tensor& tensor) { return argument(tensor).clone(); });
  } else {
    try {
      rehearse([](const Tensor& tensor) { return dummy(tensor, false); });
    } catch (const c10::Error&) {  // zeros are good indices, but bad divisors and probabilities
      rehearse([](const Tensor& tensor) { return dummy(tensor, true); });
    }
  }

  std::vector<Tensor> real = tensors_in(inputs), tried = tensors_in(dummies);
  for (size_t i = 0; i < real.size(); i++)
    if (real[i].sizes() != tried[i].sizes())  // an `out=` argument
      real[i].resize_(tried[i].sizes()).as_strided_(tried[i].sizes(), tried[i].strides());
  Stack outputs = with_tensors(results, [&](const Tensor& result) {
    for (size_t i = 0; i < real.size(); i++)
      if (result.is_same(tried[i])) return real[i];
    return at::empty_strided(result.sizes(), result.strides(), result.options().device(device));
  });

  auto kernel = [op, randomness, arguments = with_tensors(inputs, argument),
                 targets = tensors_in(with_tensors(outputs, argument))] {
    PlainDispatch plain;
    NoWarnings already_given;
    c10::InferenceMode any_tensor_may_be_written;
    try {
      auto computed = tensors_in(run_on_cpu(op, randomness.seeded(arguments)));
      for (size_t i = 0; i < targets.size(); i++)
        if (computed[i].data_ptr() != targets[i].data_ptr()) targets[i].copy_(computed[i]);
    } catch (const c10::Error& error) {
      fprintf(stderr, "%s: Assertion `%s` failed.\n", op.schema().name().c_str(),
              error.what_without_backtrace());
      simulator::fail(cudaErrorAssert);
    }
  };
  // An operator has a kernel for each type.
  std::string types = real.empty() ? "" : c10::toString(real[0].scalar_type());
  C10_CUDA_CHECK(simulator::load((toString(op.operator_name()) + " " + types).c_str()));
  C10_CUDA_CHECK(simulator::launch(stream, std::move(kernel)));
  stack->insert(stack->end(), outputs.begin(), outputs.end());
}

bool is_on_one_device(const OperatorHandle& op, const Stack& stack) {
  auto tensors = tensors_in(torch::jit::last(stack, op.schema().arguments().size()));
  return std::ranges::all_of(tensors, [&](auto& t) { return t.device() == tensors[0].device(); });
}

// Between devices, torch's own code calls cudaMemcpyAsync.
void copy(const OperatorHandle& op, Stack* stack) {
  if (is_on_one_device(op, *stack)) return launch(op, stack);
  Stack inputs = torch::jit::pop(*stack, 3);
  stack->push_back(at::native::copy_(inputs[0].toTensor(), inputs[1].toTensor(), inputs[2].toBool()));
}

// For an operator whose version for other devices only calls further operators.
void decompose(const OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

void foreach(const OperatorHandle& op, Stack* stack) {
  is_on_one_device(op, *stack) ? launch(op, stack) : decompose(op, stack);
}

// Only CUDA's softmax turns half into float as it goes.
void softmax(const OperatorHandle& op, Stack* stack) {
  IValue* inputs = &*stack->end() - op.schema().arguments().size();
  if (inputs[2].toBool()) inputs[0] = inputs[0].toTensor().to(at::kFloat), inputs[2] = false;
  launch(op, stack);
}

void softmax_backward(const OperatorHandle& op, Stack* stack) {
  IValue* inputs = &*stack->end() - op.schema().arguments().size();
  at::ScalarType wanted = inputs[3].toScalarType();
  inputs[3] = inputs[0].toTensor().scalar_type();
  launch(op, stack);
  stack->back() = stack->back().toTensor().to(wanted);
}

// The CPU's version takes no generator, and would draw from the CPU's.
std::tuple<Tensor, Tensor> dropout(const Tensor& input, double p, std::optional<bool> train) {
  if (!train.value_or(true)) p = 0;
  Tensor mask = at::empty_like(input, at::dtype(at::kBool)).bernoulli_(1 - p);
  return {input.mul(mask).mul_(p == 1 ? 0 : 1 / (1 - p)), mask};
}

using Maybe = const std::optional<Tensor>&;

std::tuple<Tensor, Tensor, Tensor, Tensor> batch_norm(
    const Tensor& input, const Tensor& weight, Maybe bias, Maybe mean, Maybe variance,
    bool training, double momentum, double eps) {
  auto reserve = at::empty_strided({0}, {1}, input.options().dtype(at::kByte));
  return std::tuple_cat(
      at::native_batch_norm(input, weight, bias, mean, variance, training, momentum, eps),
      std::tuple(reserve));
}

std::tuple<Tensor, Tensor, Tensor> batch_norm_backward(
    const Tensor& input, const Tensor& gradient, const Tensor& weight, Maybe mean, Maybe variance,
    Maybe saved_mean, Maybe saved_inverse_std, double eps, const Tensor&) {
  return at::native_batch_norm_backward(gradient, input, weight, mean, variance, saved_mean,
                                        saved_inverse_std, true, eps, {true, true, true});
}

// The five kernels of SyncBatchNorm have no version for the CPU, so plain operators stand in.
Tensor by_channel(const Tensor& values) {
  auto exact = at::promoteTypes(values.scalar_type(), at::kFloat);
  return values.to(exact).movedim(1, -1).reshape({-1, values.size(1)});
}

Tensor shaped_as(const Tensor& table, const Tensor& values) {
  return table.view(values.movedim(1, -1).sizes()).movedim(-1, 1).to(values.scalar_type()).contiguous();
}

bool is_given(Maybe tensor) { return tensor && tensor->defined(); }

std::tuple<Tensor, Tensor> norm_stats(const Tensor& input, double eps) {
  Tensor values = by_channel(input), mean = values.mean(0);
  return {mean, values.sub(mean).square().mean(0).add(eps).rsqrt()};
}

std::tuple<Tensor, Tensor> norm_gather(const Tensor&, const Tensor& means, const Tensor& inverses,
                                       Maybe running_mean, Maybe running_var, double momentum,
                                       double eps, const Tensor& counts) {
  TORCH_CHECK(!is_given(running_mean) || counts.scalar_type() == running_mean->scalar_type(),
              "the counts must have the type of the running statistics");
  Tensor total = counts.sum(), shares = counts.div(total).unsqueeze(1), mean = means.mul(shares).sum(0);
  Tensor variance = inverses.pow(-2).sub(eps).add(means.sub(mean).square()).mul(shares).sum(0);
  if (is_given(running_mean)) running_mean->mul_(1 - momentum).add_(mean, momentum);
  if (is_given(running_var))
    running_var->mul_(1 - momentum).add_(variance.mul(total).div(total.sub(1)), momentum);
  return {mean, variance.add(eps).rsqrt()};
}

Tensor norm_elements(const Tensor& input, Maybe weight, Maybe bias, const Tensor& mean,
                     const Tensor& inverse, double) {
  Tensor result = by_channel(input).sub(mean).mul(is_given(weight) ? inverse.mul(*weight) : inverse);
  return shaped_as(is_given(bias) ? result.add(*bias) : result, input);
}

std::tuple<Tensor, Tensor, Tensor, Tensor> norm_backward_sums(
    const Tensor& gradient, const Tensor& input, const Tensor& mean, const Tensor& inverse,
    Maybe weight, bool for_input, bool for_weight, bool for_bias) {
  Tensor values = by_channel(gradient), sum = values.sum(0), none;
  Tensor tilt = values.mul(by_channel(input).sub(mean)).sum(0);
  return {for_input ? sum : none, for_input ? tilt : none,
          for_weight ? tilt.mul(inverse).to(weight->scalar_type()) : none,
          for_bias ? sum.clone().to(weight->scalar_type()) : none};
}

Tensor norm_backward_elements(const Tensor& gradient, const Tensor& input, const Tensor& mean,
                              const Tensor& inverse, Maybe weight, const Tensor& sum,
                              const Tensor& tilt, const Tensor& counts) {
  TORCH_CHECK(counts.scalar_type() == at::kInt, "the counts must be 32-bit integers");
  Tensor pull = by_channel(input).sub(mean).mul(inverse.square()).mul(tilt).add(sum).div(counts.sum());
  Tensor scale = is_given(weight) ? inverse.mul(*weight) : inverse;
  return shaped_as(by_channel(gradient).sub(pull).mul(scale), input);
}

// The cells of recurrent layers without cuDNN. Autograd sees their plain operators.
std::vector<Tensor> gates(const Tensor& sums, Maybe bias, int count) {
  return (is_given(bias) ? sums.add(*bias) : sums).chunk(count, 1);
}

std::tuple<Tensor, Tensor, Tensor> lstm_cell(const Tensor& input, const Tensor& hidden,
                                             const Tensor& cell, Maybe input_bias, Maybe bias) {
  auto own = gates(input.add(is_given(input_bias) ? hidden.add(*input_bias) : hidden), bias, 4);
  Tensor next = own[1].sigmoid().mul(cell).add(own[0].sigmoid().mul(own[2].tanh()));
  return {own[3].sigmoid().mul(next.tanh()), next, input.detach()};
}

std::tuple<Tensor, Tensor> gru_cell(const Tensor& input, const Tensor& hidden, const Tensor& state,
                                    Maybe input_bias, Maybe bias) {
  auto x = gates(input, input_bias, 3), h = gates(hidden, bias, 3);
  Tensor fresh = x[2].add(x[0].add(h[0]).sigmoid().mul(h[2])).tanh();
  return {fresh.add(x[1].add(h[1]).sigmoid().mul(state.sub(fresh))), input.detach()};
}

// These launch nothing, or make kinds of tensor that are not plain memory.
bool keeps_its_own(const OperatorHandle& op) {
  auto is_view = [](auto& result) { return result.alias_info() && !result.alias_info()->isWrite(); };
  return std::ranges::any_of(op.schema().returns(), is_view) ||
         is_named(op, {"empty", "resize_", "set_", "is_set_to", "_local_scalar_dense",
                       "record_stream", "_efficientzerotensor", "is_pinned", "_pin_memory",
                       "_nested", "_to_sparse", "quantize", "_make_per"});
}

template <void (*function)(const OperatorHandle&, Stack*)>
torch::CppFunction boxed() {
  return torch::CppFunction::makeFromBoxedFunction<function>();
}

int64_t attention_from_plain_operators(const Tensor&, const Tensor&, const Tensor&, Maybe, double,
                                       bool, std::optional<double>, bool) {
  return int64_t(at::SDPBackend::math);
}
}  // namespace

extern "C" void replace_kernels() {
  NoWarnings about_overriding;
  auto& aten = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, 0);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    if (op && name.name.starts_with("aten::") && op->hasKernelForDispatchKey(c10::DispatchKey::CUDA) &&
        op->hasComputedKernelForDispatchKey(c10::DispatchKey::CPU) && !keeps_its_own(*op))
      aten.impl(toString(name).c_str(), is_named(*op, {"_foreach"}) ? boxed<foreach>() : boxed<launch>());
  }
  aten.impl("convolution", boxed<launch>());
  aten.impl("copy_", boxed<copy>());
  for (auto name : {"_softmax", "_log_softmax"}) aten.impl(name, boxed<softmax>());
  for (auto name : {"_softmax_backward_data", "_log_softmax_backward_data"})
    aten.impl(name, boxed<softmax_backward>());
  auto& autograd = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::AutogradCUDA, __FILE__, 0);
  autograd.impl("_fused_rms_norm", boxed<decompose>());
  for (auto* library : {&aten, &autograd}) {
    library->impl("_thnn_fused_lstm_cell", lstm_cell);
    library->impl("_thnn_fused_gru_cell", gru_cell);
  }
  aten.impl("native_dropout", dropout);
  aten.impl("cudnn_batch_norm", batch_norm);
  aten.impl("cudnn_batch_norm_backward", batch_norm_backward);
  aten.impl("batch_norm_stats", norm_stats);
  aten.impl("batch_norm_gather_stats_with_counts", norm_gather);
  aten.impl("batch_norm_elemt", norm_elements);
  aten.impl("batch_norm_backward_reduce", norm_backward_sums);
  aten.impl("batch_norm_backward_elemt", norm_backward_elements);
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(attention_from_plain_operators);
  aten.impl("_fused_sdp_choice", attention_from_plain_operators);
}
