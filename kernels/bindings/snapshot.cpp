// What a set of places in Python's objects held, and a quick test that they still do. A compiled
// call makes that test of thousands of places; see pycnn/compile/guard.py.
#include <pybind11/pybind11.h>
#include <structmember.h>

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

namespace py = pybind11;

namespace {

using Objects = std::vector<PyObject*>;

enum class Kind { kContents, kKeys, kEntry, kAttribute, kSlot };

// A number that changes whenever a dict does; or 0, where Python keeps none that can be trusted.
std::uint64_t version_of([[maybe_unused]] PyObject* dict) {
#if PY_VERSION_HEX < 0x030D0000
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
  return reinterpret_cast<PyDictObject*>(dict)->ma_version_tag;
#else
  return 0;
#endif
}

int collect(PyObject* object, void* objects) {
  static_cast<Objects*>(objects)->push_back(object);
  return 0;
}

struct Place {
  Kind kind;
  PyObject* owner;
  PyObject* name;  // of an entry or an attribute; for a slot, its descriptor
  bool is_dict = kind <= Kind::kEntry && PyDict_Check(owner);
  std::uint64_t version = 0;
  std::uint32_t first = 0, count = 0;  // of its objects, among the snapshot's

  // An OrderedDict keeps its order apart from its items.
  bool has_order() const { return PyDict_GET_SIZE(owner) > 1 && PyODict_Check(owner); }
  std::uint64_t current_version() const { return is_dict && !has_order() ? version_of(owner) : 0; }

  PyObject* slot() const {
    const auto offset = reinterpret_cast<PyMemberDescrObject*>(name)->d_member->offset;
    return *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(owner) + offset);
  }

  // Lists what it holds now. An attribute may be made on demand, so it is returned to be kept.
  py::object read(Objects& found) const {
    found.clear();
    PyObject *key, *value = nullptr;
    py::object made;
    if (kind == Kind::kSlot) {
      value = slot();
    } else if (kind == Kind::kAttribute) {
      made = py::reinterpret_steal<py::object>(value = PyObject_GetAttr(owner, name));
      if (!value) PyErr_Clear();
    } else if (kind == Kind::kEntry) {
      value = PyDict_GetItem(owner, name);
    } else if (is_dict) {
      PyObject* item;
      for (Py_ssize_t at = 0; PyDict_Next(owner, &at, &key, &item);) {
        found.push_back(key);
        if (kind == Kind::kContents) found.push_back(item);
      }
    }
    if (kind == Kind::kContents && (!is_dict || has_order()) && PyObject_IS_GC(owner))
      Py_TYPE(owner)->tp_traverse(owner, collect, &found);
    if (value) found.push_back(value);
    return made;
  }
};

py::tuple as_tuple(std::span<PyObject* const> objects) {
  // First, as making a tuple can run the garbage collector.
  for (PyObject* object : objects) Py_INCREF(object);
  py::tuple all(objects.size());
  for (std::size_t at = 0; at < objects.size(); ++at) PyTuple_SET_ITEM(all.ptr(), at, objects[at]);
  return all;
}

// It owns no references, which would hide cycles from the garbage collector. Its maker keeps
// `places` and `kept` for as long as it uses the snapshot.
class Snapshot {
 public:
  Snapshot(const py::list& places, py::list kept) {
    Objects found;
    for (const py::handle each : places) {
      const auto [kind, owner, name] = each.cast<std::tuple<int, py::handle, py::handle>>();
      Place place{Kind(kind), owner.ptr(), name.ptr()};
      place.version = place.current_version();
      const py::object made = place.read(found);
      place.first = objects_.size();
      place.count = found.size();
      for (PyObject* object : found) kept.append(objects_.emplace_back(object));
      places_.push_back(place);
    }
  }

  // Where a place has other objects, `alike` is asked about a tuple of the old and one of the new.
  bool holds(const py::handle alike) {
    Objects found;
    for (Place& place : places_) {
      if (place.kind == Kind::kSlot && place.count && place.slot() == objects_[place.first])
        continue;
      const std::uint64_t version = place.current_version();
      if (version && version == place.version) continue;
      const py::object made = place.read(found);
      const auto known = std::span(objects_).subspan(place.first, place.count);
      if (!std::ranges::equal(found, known)) {
        const py::tuple now = as_tuple(found);
        if (!alike(as_tuple(known), now).cast<bool>()) return false;
      }
      place.version = version;
    }
    return true;
  }

 private:
  std::vector<Place> places_;
  Objects objects_;
};

}  // namespace

void bind_snapshot(py::module_& module) {
  py::class_<Snapshot>(module, "Snapshot")
      .def(py::init<const py::list&, py::list>())
      .def("holds", &Snapshot::holds);
}
