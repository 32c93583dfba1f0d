#include "modcache/model.h"

#include <ATen/ops/from_blob.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>

#include "reader/container.h"
#include "runner/generation.h"
#include "runner/matching.h"
#include "runner/program.h"

namespace modcache {

using namespace detail;

namespace {

struct ModesOfACall {
  c10::AutoGradMode no_gradients{false};
  c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};  // casts are in the graphs
};

}  // namespace

struct Model::State {
  State(const Members& members, const Options& options)
      : manifest(Manifest::parse(members.manifest.view(), members.graphs.view(), members.code.view(),
                                 members.weights.view())),
        routes(manifest, options) {
    open_native_library();
    const c10::InferenceMode ordinary_tensors(false);  // which can be changed in any mode
    std::map<std::string, at::Tensor> weights;
    for (const auto& [name, weight] : manifest.weights) {
      const at::Tensor view = at::from_blob(
          members.weights.data.get() + weight.offset, integers(weight.spec.shape, {}),
          integers(weight.spec.strides, {}), [memory = members.weights.data](void*) {}, dtype_named(weight.spec.dtype));
      weights[name] = moved_to(view, home_device(weight.spec.device));
    }
    const auto add_program = [&](std::vector<Program>& list, const Plan& plan) {
      Tensors state;
      for (const std::string& name : plan.state) state.push_back(weights.at(name));
      has_state |= list.emplace_back(manifest, plan, std::move(state), routes).changes_state();
    };
    for (const Plan& plan : manifest.plans) add_program(programs, plan);
    for (const Plan& plan : manifest.generation.plans) add_program(generation_programs, plan);
    manifest.code.clear();  // it refers to a member, which goes now
  }

  template <typename Call>
  Outputs run(const Call& call) {
    const ModesOfACall modes;
    if (programs.empty()) throw InputMismatchError("this model was packed only for generate");
    const Match match = match_call(manifest, call);
    last_used = match.plan;
    std::unique_lock turn(mutex, std::defer_lock);
    if (has_state) turn.lock();
    return programs[match.plan].run(match.inputs, match.sizes);
  }

  Manifest manifest;
  Routes routes;
  std::vector<Program> programs, generation_programs;
  std::atomic<std::size_t> last_used = 0;
  bool has_state = false;  // calls that change a buffer take turns
  std::mutex mutex;
};

Model Model::load(const std::filesystem::path& path, const Key& key, const Options& options) {
  return Model(
      std::make_shared<State>(decrypt_model(Source::of_file(path), key, options.trusted, options.license), options));
}

Model Model::load(const std::vector<std::uint8_t>& bytes, const Key& key, const Options& options) {
  return load(bytes.data(), bytes.size(), key, options);
}

Model Model::load(const void* bytes, std::size_t size, const Key& key, const Options& options) {
  const Source source = Source::of_bytes({static_cast<const char*>(bytes), size});
  return Model(std::make_shared<State>(decrypt_model(source, key, options.trusted, options.license), options));
}

Outputs Model::run(const std::vector<at::Tensor>& inputs) const { return state_->run(inputs); }

Outputs Model::run_named(const Arguments& arguments) const { return state_->run(arguments); }

at::Tensor Model::generate(const at::Tensor& input_ids, const GenerateOptions& options) const {
  const ModesOfACall modes;
  return detail::generate(state_->manifest.generation, state_->generation_programs,
                          state_->has_state ? &state_->mutex : nullptr, input_ids, options);
}

std::vector<std::string> Model::signatures() const {
  std::vector<std::string> texts;
  for (const Plan& plan : state_->manifest.plans) texts.push_back(signature_of(plan));
  return texts;
}

std::vector<Subgraph> Model::subgraphs() const {
  return (state_->programs.empty() ? state_->generation_programs.back() : state_->programs[state_->last_used])
      .subgraphs();
}

const at::Tensor& Outputs::at(const std::string& name) const {
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end())
    throw std::out_of_range(c10::str("no output is named ", name, "; there are ", c10::Join(", ", names)));
  return (*this)[found - names.begin()];
}

}  // namespace modcache
