package hidden

import (
	"cmp"
	"fmt"

	"github.com/cilium/ebpf/btf"
)

// layout answers questions about the running kernel's types.
type layout struct {
	types *btf.Spec
	// err is from the first question that had no answer.
	err error
}

func readLayout() (*layout, error) {
	types, err := btf.LoadKernelSpec()
	return &layout{types: types}, err
}

func (l *layout) structure(name string) *btf.Struct {
	var found *btf.Struct
	if err := l.types.TypeByName(name, &found); err != nil {
		l.err = cmp.Or(l.err, err)
		return &btf.Struct{}
	}
	return found
}

func (l *layout) offset(structure, member string) int32 {
	offset, found := offsetAmong(l.structure(structure).Members, member)
	if !found {
		l.err = cmp.Or(l.err, fmt.Errorf("the kernel's %s has no member %s", structure, member))
	}
	return offset
}

func offsetAmong(members []btf.Member, name string) (offset int32, found bool) {
	for _, m := range members {
		var inner []btf.Member
		switch nested := m.Type.(type) {
		case *btf.Struct:
			inner = nested.Members
		case *btf.Union:
			inner = nested.Members
		}
		if found = m.Name == name; m.Name == "" {
			offset, found = offsetAmong(inner, name)
		}
		if found {
			return int32(m.Offset.Bytes()) + offset, true
		}
	}
	return 0, false
}

func (l *layout) constant(enumeration, name string) (value uint64, known bool) {
	var found *btf.Enum
	if l.types.TypeByName(enumeration, &found) == nil {
		for _, v := range found.Values {
			if v.Name == name {
				return v.Value, true
			}
		}
	}
	return 0, false
}
