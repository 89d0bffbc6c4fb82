// One MLX primitive that queues any of our kernels on a CPU stream. It is the CPU's counterpart of
// mx.fast.metal_kernel.

#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "mlx/backend/cpu/encoder.h"
#include "mlx/ops.h"
#include "mlx/primitives.h"
#include "mlx/version.h"

// This compiles nanobind's runtime into the module, as nanobind's own build rules would.
#include <nb_combined.cpp>

namespace mx = mlx::core;

namespace {

using Function = void (*)(void* const* buffers, const double* numbers);

class Kernel : public mx::Primitive {
 public:
  Kernel(mx::Stream stream, Function function, std::vector<double> numbers, size_t updated)
      : Primitive(stream), function_(function), numbers_(std::move(numbers)), updated_(updated) {}

  void eval_cpu(const std::vector<mx::array>& inputs, std::vector<mx::array>& outputs) override {
    std::vector<void*> buffers;
    buffers.reserve(inputs.size() + outputs.size());
    for (auto& input : inputs) buffers.push_back(input.size() ? const_cast<void*>(input.data<void>()) : nullptr);
    size_t fresh = outputs.size() - updated_;
    for (size_t i = 0; i < fresh; i++) {
      outputs[i].set_data(mx::allocator::malloc(outputs[i].nbytes()));
      buffers.push_back(outputs[i].data<void>());
    }
    for (size_t i = 0; i < updated_; i++) outputs[fresh + i].copy_shared_buffer(inputs[inputs.size() - updated_ + i]);
    mx::cpu::get_command_encoder(stream()).dispatch(
        [function = function_, buffers = std::move(buffers), numbers = numbers_] {
          function(buffers.data(), numbers.data());
        });
  }

  void eval_gpu(const std::vector<mx::array>&, std::vector<mx::array>&) override {
    throw std::runtime_error("A CPU kernel was queued on a GPU stream.");
  }

  const char* name() const override { return "MlxSpecKernel"; }

 private:
  Function function_;
  std::vector<double> numbers_;
  size_t updated_;
};

// Returns whether an array is known to be row-contiguous. Before it is evaluated, that is known only of the outputs of
// our own kernels.
bool known_contiguous(const mx::array& array) {
  if (array.status() != mx::array::Status::unscheduled) return array.flags().row_contiguous;
  return array.has_primitive() && dynamic_cast<const Kernel*>(&array.primitive());
}

// Adds the kernel at `address` to MLX's graph: see CpuKernel in library.py.
//
// The kernel receives the buffers of the inputs, and then those of the new outputs. It may write to the last `updated`
// inputs. Those are returned as further outputs, so that MLX runs later reads after the write.
std::vector<mx::array> launch(uintptr_t address, std::vector<mx::array> inputs,
                              const std::vector<std::pair<std::vector<int>, mx::Dtype>>& outputs,
                              std::vector<double> numbers, size_t updated) {
  auto stream = mx::default_stream(mx::Device::cpu);
  for (auto& input : inputs)
    if (!known_contiguous(input)) input = mx::contiguous(input, false, stream);
  std::vector<mx::Shape> shapes;
  std::vector<mx::Dtype> dtypes;
  for (auto& [shape, dtype] : outputs) {
    shapes.emplace_back(shape.begin(), shape.end());
    dtypes.push_back(dtype);
  }
  for (size_t i = inputs.size() - updated; i < inputs.size(); i++) {
    shapes.push_back(inputs[i].shape());
    dtypes.push_back(inputs[i].dtype());
  }
  auto kernel = std::make_shared<Kernel>(stream, reinterpret_cast<Function>(address), std::move(numbers), updated);
  return mx::array::make_arrays(std::move(shapes), dtypes, kernel, inputs);
}

}  // namespace

NB_MODULE(_binding, module) {
  module.def("launch", &launch);
  module.attr("mlx_version") = nanobind::make_tuple(MLX_VERSION_MAJOR, MLX_VERSION_MINOR, MLX_VERSION_PATCH);
}
