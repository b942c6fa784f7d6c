// Stands in for XLA, so that a build of the library can be called where Python cannot load it.
// It serves the calls that remote.py writes to its input, until that ends.

#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <string>
#include <thread>
#include <vector>

#include "xla/ffi/api/c_api.h"

struct XLA_FFI_Error {
  std::string message;
};

namespace {

constexpr int64_t kThreads = 3;

void read_bytes(void* target, size_t size) {
  if (size > 0 && std::fread(target, size, 1, stdin) != 1) std::exit(0);
}

int64_t read_number() {
  int64_t number;
  read_bytes(&number, sizeof number);
  return number;
}

// Allocated to the byte, so that a sanitizer sees any access past the end.
template <class T>
std::vector<T> read_array() {
  std::vector<T> array(read_number() / sizeof(T));
  read_bytes(array.data(), array.size() * sizeof(T));
  return array;
}

std::string read_text() {
  const std::vector<char> text = read_array<char>();
  return {text.begin(), text.end()};
}

template <class Bytes>
void write_bytes(const Bytes& bytes) {
  const int64_t size = bytes.size();
  std::fwrite(&size, sizeof size, 1, stdout);
  if (size > 0) std::fwrite(bytes.data(), size, 1, stdout);
  std::fflush(stdout);
}

struct Buffer {
  XLA_FFI_DataType type = static_cast<XLA_FFI_DataType>(read_number());
  std::vector<int64_t> shape = read_array<int64_t>();
  std::vector<char> data = read_array<char>();
  XLA_FFI_Buffer view = {XLA_FFI_Buffer_STRUCT_SIZE,         nullptr,     type, data.data(),
                         static_cast<int64_t>(shape.size()), shape.data()};
};

struct Attribute {
  std::string name = read_text();
  XLA_FFI_AttrType kind = static_cast<XLA_FFI_AttrType>(read_number());
  XLA_FFI_DataType type = static_cast<XLA_FFI_DataType>(read_number());
  std::vector<char> value = read_array<char>();
  XLA_FFI_ByteSpan name_view = {name.data(), name.size()};
  XLA_FFI_ByteSpan text_view = {value.data(), value.size()};
  XLA_FFI_Scalar scalar_view = {type, value.data()};
  XLA_FFI_Array array_view = {type, value.size() / sizeof(int64_t), value.data()};

  void* view() {
    if (kind == XLA_FFI_AttrType_STRING) return &text_view;
    return kind == XLA_FFI_AttrType_SCALAR ? static_cast<void*>(&scalar_view) : &array_view;
  }
};

XLA_FFI_Api make_api() {
  XLA_FFI_Api api = {};
  api.struct_size = XLA_FFI_Api_STRUCT_SIZE;
  api.XLA_FFI_Error_Create = [](XLA_FFI_Error_Create_Args* args) { return new XLA_FFI_Error{args->message}; };
  api.XLA_FFI_ThreadPool_NumThreads = [](XLA_FFI_ThreadPool_NumThreads_Args* args) -> XLA_FFI_Error* {
    *args->num_threads = kThreads;
    return nullptr;
  };
  api.XLA_FFI_ThreadPool_Schedule = [](XLA_FFI_ThreadPool_Schedule_Args* args) -> XLA_FFI_Error* {
    std::thread(args->task, args->data).detach();
    return nullptr;
  };
  return api;
}

// Answers with an error message, which is empty on success, and the results.
void serve_call(void* library, const XLA_FFI_Api& api) {
  auto* handler = reinterpret_cast<XLA_FFI_Handler*>(dlsym(library, read_text().c_str()));
  std::deque<Buffer> operands(read_number());
  std::deque<Buffer> own_results(read_number());
  std::vector<Buffer*> results;
  for (Buffer& own : own_results) {
    const int64_t alias = read_number();
    results.push_back(alias < 0 ? &own : &operands[alias]);
  }
  std::deque<Attribute> attributes(read_number());

  std::vector<XLA_FFI_ArgType> operand_types(operands.size(), XLA_FFI_ArgType_BUFFER);
  std::vector<void*> operand_views, result_views, values;
  for (Buffer& operand : operands) operand_views.push_back(&operand.view);
  std::vector<XLA_FFI_RetType> result_types(results.size(), XLA_FFI_RetType_BUFFER);
  for (Buffer* result : results) result_views.push_back(&result->view);
  std::vector<XLA_FFI_AttrType> types;
  std::vector<XLA_FFI_ByteSpan*> names;
  for (Attribute& attribute : attributes) {
    names.push_back(&attribute.name_view);
    types.push_back(attribute.kind);
    values.push_back(attribute.view());
  }

  XLA_FFI_CallFrame frame = {};
  frame.struct_size = XLA_FFI_CallFrame_STRUCT_SIZE;
  frame.api = &api;
  frame.stage = XLA_FFI_ExecutionStage_EXECUTE;
  frame.args = {XLA_FFI_Args_STRUCT_SIZE, nullptr, static_cast<int64_t>(operands.size()),
                operand_types.data(), operand_views.data()};
  frame.rets = {XLA_FFI_Rets_STRUCT_SIZE, nullptr, static_cast<int64_t>(results.size()), result_types.data(),
                result_views.data()};
  frame.attrs = {XLA_FFI_Attrs_STRUCT_SIZE,
                 nullptr,
                 static_cast<int64_t>(attributes.size()),
                 types.data(),
                 names.data(),
                 values.data()};
  const XLA_FFI_Error* error = handler(&frame);
  write_bytes(error ? error->message : "");
  for (const Buffer* result : results) write_bytes(result->data);
  delete error;
}

}  // namespace

int main(int, char** arguments) {
  void* library = dlopen(arguments[1], RTLD_NOW);
  if (!library) {
    std::fprintf(stderr, "%s\n", dlerror());
    return 1;
  }
  const auto supported_isa = reinterpret_cast<const char* (*)(size_t)>(dlsym(library, "abele_supported_isa"));
  std::string names;
  for (size_t rank = 0; supported_isa(rank); ++rank) names += std::string(supported_isa(rank)) + " ";
  write_bytes(names);
  const XLA_FFI_Api api = make_api();
  while (true) serve_call(library, api);
}
