package setup

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"math/bits"
	"os"
	"runtime"
	"slices"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"drover.dev/drover/network/kernel"
)

// legacyTable is a table of iptables-legacy, as the kernel's own array of entries.
type legacyTable struct {
	IPv6    bool       `json:"ipv6,omitempty"`
	Info    legacyInfo `json:"info"`
	Entries []byte     `json:"entries"`
}

// legacyInfo is struct ipt_getinfo.
type legacyInfo struct {
	Name              [32]byte
	Hooks             uint32
	Starts, Policies  [5]uint32
	Count, EntryBytes uint32
}

// legacyABI is what differs between the two families' socket interfaces.
type legacyABI struct {
	kernel.Family
	program, names string
	level          int
	// entrySize is that of struct ipt_entry or ip6t_entry. What follows its field next_offset, only the kernel writes.
	entrySize, nextOffset int
}

const (
	legacyGetInfo, legacyGetEntries, legacyReplace = 64, 65, 64 // IPT_SO_*

	legacyExtensionHeader = 32
)

var legacyABIs = map[bool]legacyABI{
	false: {kernel.IPv4, "iptables", "ip_tables_names", unix.SOL_IP, 112, 90},
	true:  {kernel.IPv6, "ip6tables", "ip6_tables_names", unix.SOL_IPV6, 168, 142},
}

func (t legacyTable) String() string {
	return fmt.Sprintf("the legacy %s table %q", legacyABIs[t.IPv6].program, kernel.Text(t.Info.Name[:]))
}

// call gets or sets a socket option in the calling thread's namespace.
func (t legacyTable) call(trap uintptr, option int, buffer []byte) error {
	abi := legacyABIs[t.IPv6]
	fd, err := unix.Socket(int(abi.Proto), unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.IPPROTO_RAW)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(fd) }()
	if trap == unix.SYS_SETSOCKOPT {
		return unix.SetsockoptString(fd, abi.level, option, string(buffer))
	}
	size := uint32(len(buffer))
	if _, _, errno := unix.Syscall6(trap, uintptr(fd), uintptr(abi.level), uintptr(option), uintptr(unsafe.Pointer(&buffer[0])), uintptr(unsafe.Pointer(&size)), 0); errno != 0 {
		return errno
	}
	return nil
}

// presentInfo creates the table if the namespace lacks it.
func (t legacyTable) presentInfo() (info legacyInfo, err error) {
	buffer := make([]byte, binary.Size(info))
	copy(buffer, t.Info.Name[:])
	if err := t.call(unix.SYS_GETSOCKOPT, legacyGetInfo, buffer); err != nil {
		return info, err
	}
	_, err = binary.Decode(buffer, binary.NativeEndian, &info)
	return info, err
}

// readLegacyTables reads those of the calling thread's namespace. Counters are zero.
func readLegacyTables() (tables []legacyTable, err error) {
	for _, isIPv6 := range []bool{false, true} {
		names, err := os.ReadFile("/proc/thread-self/net/" + legacyABIs[isIPv6].names)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		for _, name := range slices.Sorted(strings.FieldsSeq(string(names))) {
			t := legacyTable{IPv6: isIPv6}
			copy(t.Info.Name[:], name)
			if err := t.read(); err != nil {
				return nil, fmt.Errorf("read %s: %w", t, err)
			}
			tables = append(tables, t)
		}
	}
	return tables, nil
}

func (t *legacyTable) read() error {
	info, err := t.presentInfo()
	if err != nil {
		return err
	}
	t.Info = info
	const entriesOffset = 40 // in struct ipt_get_entries
	buffer := slices.Concat(info.Name[:], kernel.Native32(info.EntryBytes), make([]byte, 4+info.EntryBytes))
	if err := t.call(unix.SYS_GETSOCKOPT, legacyGetEntries, buffer); err != nil {
		return err
	}
	t.Entries = buffer[entriesOffset:]
	for head := range t.entries() {
		clear(head[legacyABIs[t.IPv6].nextOffset+2:])
	}
	return nil
}

// entries yields each rule's fixed part, and its matches and target.
func (t legacyTable) entries() iter.Seq2[[]byte, []extension] {
	head := legacyABIs[t.IPv6].entrySize
	return func(yield func([]byte, []extension) bool) {
		for rest := t.Entries; len(rest) >= head; {
			size := int(binary.NativeEndian.Uint16(rest[legacyABIs[t.IPv6].nextOffset:]))
			if size < head || size > len(rest) {
				return
			}
			var extensions []extension
			for tail := rest[head:size]; len(tail) >= legacyExtensionHeader; {
				end := min(len(tail), max(legacyExtensionHeader, int(binary.NativeEndian.Uint16(tail))))
				extensions = append(extensions, extension{kernel.Text(tail[2 : legacyExtensionHeader-1]), tail[legacyExtensionHeader:end]})
				tail = tail[end:]
			}
			if !yield(rest[:head], extensions) {
				return
			}
			rest = rest[size:]
		}
	}
}

// empty tells a table that was only listed, which has an ACCEPT policy for each hook and an end marker.
func (t legacyTable) empty() bool {
	const accept = 1<<32 - 2
	accepting := 0
	for _, extensions := range t.entries() {
		if len(extensions) == 1 && extensions[0].name == "" && kernel.Number(binary.NativeEndian, extensions[0].info) == accept {
			accepting++
		}
	}
	hooks := bits.OnesCount32(t.Info.Hooks)
	return int(t.Info.Count) == hooks+1 && accepting == hooks
}

func (t legacyTable) unportable() (found []string) {
	for _, extensions := range t.entries() {
		for _, e := range extensions {
			if why, ok := tied[e.name]; ok {
				found = append(found, fmt.Sprintf("a rule in %s that %s", t, why))
			}
		}
	}
	return found
}

func (r renumbering) legacyTable(t legacyTable) {
	size := int(legacyABIs[t.IPv6].Size)
	for head, extensions := range t.entries() {
		// The source and the destination come first, then their masks.
		for at := 0; at < 2*size; at += size {
			if mask := head[2*size+at:][:size]; mask[size-1] == 0xFF {
				r.addresses(head[at:][:size])
			}
		}
		for _, e := range extensions {
			r.extension(e)
		}
	}
}

// install replaces the table of that name in the calling thread's namespace.
func (t legacyTable) install() error {
	present, err := t.presentInfo()
	if err != nil {
		return &Error{t.String(), err}
	}
	oldCounters := make([][2]uint64, present.Count)
	var pinner runtime.Pinner
	defer pinner.Unpin()
	pinner.Pin(&oldCounters[0])
	header, err := binary.Append(nil, binary.NativeEndian, struct { // struct ipt_replace
		Name                     [32]byte
		Hooks, Count, EntryBytes uint32
		Starts, Policies         [5]uint32
		OldCount                 uint32
		OldCounters              uint64
	}{t.Info.Name, t.Info.Hooks, t.Info.Count, uint32(len(t.Entries)), t.Info.Starts, t.Info.Policies, present.Count, uint64(uintptr(unsafe.Pointer(&oldCounters[0])))})
	if err == nil {
		err = t.call(unix.SYS_SETSOCKOPT, legacyReplace, append(header, t.Entries...))
	}
	if err != nil {
		return &Error{t.String(), err}
	}
	return nil
}
