// The line of the user's program that the calling thread is at.
#pragma once

#include <algorithm>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

// Of CPython's interface, as its headers may not be installed. The interpreter supplies them.
extern "C" {
#pragma GCC visibility push(default)
[[gnu::weak]] int PyGILState_Ensure();
[[gnu::weak]] void PyGILState_Release(int);
[[gnu::weak]] void* PyGILState_GetThisThreadState();
[[gnu::weak]] void* PyThreadState_GetFrame(void*);
[[gnu::weak]] void* PyFrame_GetBack(void*);
[[gnu::weak]] void* PyFrame_GetCode(void*);
[[gnu::weak]] int PyFrame_GetLasti(void*);
[[gnu::weak]] int PyCode_Addr2Line(void*, int);
[[gnu::weak]] void* PyObject_GetAttrString(void*, const char*);
[[gnu::weak]] void* PyUnicode_AsEncodedString(void*, const char*, const char*);
[[gnu::weak]] char* PyBytes_AsString(void*);
[[gnu::weak]] void Py_DecRef(void*);
#pragma GCC visibility pop
}

namespace mc2emu {

// Paths that begin with one of these are not the user's.
inline auto& library_paths = *new std::vector<std::string>;

struct Site {
  std::string text() const {
    if (!code) return "at an unknown line";
    return (in_backward ? "in the backward pass of " : "at ") + *file + ":" +
           std::to_string(PyCode_Addr2Line(code, instruction));
  }

  void* code = nullptr;  // which is kept alive
  const std::string* file = nullptr;
  int instruction = 0;
  bool in_backward = false;
};

// Return a code object's file, or "" if it is a library's. This needs the GIL.
inline const std::string& file_of(void* frame, void*& code) {
  static auto& files = *new std::unordered_map<void*, std::string>;
  const auto [found, is_new] = files.try_emplace(code = PyFrame_GetCode(frame));
  std::string& file = found->second;
  if (!is_new) {
    Py_DecRef(code);
    return file;
  }
  void* name = PyObject_GetAttrString(code, "co_filename");
  void* bytes = PyUnicode_AsEncodedString(name, "utf-8", "backslashreplace");
  file = PyBytes_AsString(bytes);
  Py_DecRef(bytes), Py_DecRef(name);
  if (std::ranges::any_of(library_paths, [&](auto& path) { return file.starts_with(path); }))
    file.clear();
  return file;
}

// Autograd's threads have no frame of the user's, so they get the line that started the pass.
inline Site current_site(bool starts_backward = false) {
  static Site backward;
  const int gil = PyGILState_Ensure();
  Site site = backward;
  for (void* frame = PyThreadState_GetFrame(PyGILState_GetThisThreadState()); frame;) {
    void *code, *caller = nullptr;
    if (const std::string& file = file_of(frame, code); file.empty()) {
      caller = PyFrame_GetBack(frame);
    } else {
      site = {code, &file, PyFrame_GetLasti(frame), starts_backward};
    }
    Py_DecRef(std::exchange(frame, caller));
  }
  if (starts_backward) backward = site;
  PyGILState_Release(gil);
  return site;
}

}  // namespace mc2emu
