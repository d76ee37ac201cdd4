package carry

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
	"k8s.io/utils/cpuset"

	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/proc/reach"
	"drover.dev/drover/checkpoint/proc/tracee"
)

// policy is a NUMA memory policy as numa_maps shows it, such as "bind=static:0-1". The default one is "".
type policy string

type mappingPolicy struct {
	Extent extent
	Policy policy
}

var (
	// policyModes is in the order of their numbers.
	policyModes = []string{"default", "prefer", "bind", "interleave", "local", "prefer (many)", "weighted interleave"}
	policyFlags = map[string]uint64{"": 0, "static": 1 << 15, "relative": 1 << 14, "balancing": 1 << 13}
	policyLine  = regexp.MustCompile(`^([0-9a-f]+) ((?:prefer \(many\)|weighted interleave)?\S*)`)
)

const mostNodes = 1024

func parsePolicyLine(line string) (start uint64, p policy) {
	parts := policyLine.FindStringSubmatch(line)
	if parts == nil {
		return 0, ""
	}
	start, _ = strconv.ParseUint(parts[1], 16, 64)
	return start, policy(strings.TrimPrefix(parts[2], policyModes[0]))
}

// threadPolicy reads it from the first mapping, which is the program's code and has none of its own.
func threadPolicy(tid int) (policy, error) {
	file, err := os.Open(fmt.Sprintf("/proc/%d/numa_maps", tid))
	if errors.Is(err, fs.ErrNotExist) {
		return "", nil // The kernel knows no NUMA.
	} else if err != nil {
		return "", err
	}
	defer func() { _ = file.Close() }()
	// The kernel walks further mappings only if asked for more than that line.
	var text []byte
	for piece := make([]byte, 16); ; {
		n, err := file.Read(piece)
		text = append(text, piece[:n]...)
		if match := policyLine.Find(text); err != nil || len(match) > 0 && len(text) > len(match)+len(" interleave") {
			_, p := parsePolicyLine(string(text))
			if errors.Is(err, io.EOF) {
				return p, nil
			}
			return p, err
		}
	}
}

// mappingPolicies lists the mappings that do not follow the process's first thread.
func mappingPolicies(pid int) (found []mappingPolicy, err error) {
	text, err := proc.Read(pid, "numa_maps")
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	own := map[uint64]policy{}
	first, _, _ := strings.Cut(text, "\n")
	_, usual := parsePolicyLine(first)
	for line := range strings.Lines(text) {
		if _, shown, _ := strings.Cut(line, " "); usual == "" && strings.HasPrefix(shown, policyModes[0]) {
			continue
		}
		if start, p := parsePolicyLine(line); p != usual {
			own[start] = p
		}
	}
	if len(own) == 0 {
		return nil, err
	}
	mappings, err := proc.Mappings(pid)
	for _, m := range mappings {
		if p, has := own[uint64(m.StartAddr)]; has {
			found = append(found, mappingPolicy{extent{uint64(m.StartAddr), uint64(m.EndAddr)}, p})
		}
	}
	return found, err
}

func (p policy) parse() (mode uint64, nodes [mostNodes / 64]uint64, err error) {
	rest, list, _ := strings.Cut(string(p), ":")
	name, flags, _ := strings.Cut(rest, "=")
	number := slices.Index(policyModes, name)
	set, err := cpuset.Parse(list)
	if number < 0 || err != nil {
		return 0, nodes, fmt.Errorf("%q is no known memory policy", p)
	}
	mode = uint64(number)
	for flag := range strings.SplitSeq(flags, "|") {
		mode |= policyFlags[flag]
	}
	for _, node := range set.List() {
		nodes[node%mostNodes/64] |= 1 << (node % 64)
	}
	return mode, nodes, nil
}

// apply makes a call that sets the policy. Where the machine has none of its nodes, it takes all that there are.
func (p policy) apply(g *tracee.Guest, call func(mode, nodes, count uint64) (uint64, error)) error {
	mode, nodes, err := p.parse()
	if err != nil {
		return err
	}
	for _, mask := range [][len(nodes)]uint64{nodes, {^uint64(0)}} {
		var at uint64
		if at, err = g.Put(mask); err != nil {
			return err
		}
		if _, err = call(mode, at, mostNodes); !errors.Is(err, unix.EINVAL) {
			break
		}
	}
	if errors.Is(err, unix.ENOSYS) {
		return nil // All memory is alike here.
	}
	return err
}

func (m mappingPolicy) set(g *tracee.Guest) error {
	return m.Policy.apply(g, func(mode, nodes, count uint64) (uint64, error) {
		return g.Call(unix.SYS_MBIND, m.Extent.Start, m.Extent.End-m.Extent.Start, mode, nodes, count, 0)
	})
}

func (t threadState) hasPolicy() bool { return t.Policy != "" }

func setPolicies(c reach.Container, halted tracee.Halted, threads []threadState) error {
	threads = slices.DeleteFunc(slices.Clone(threads), func(t threadState) bool { return !t.hasPolicy() })
	return eachThread(c, threads, func(tid int, t threadState) error {
		return halted.BorrowThread(tid, func(g *tracee.Guest) error {
			return t.Policy.apply(g, func(mode, nodes, count uint64) (uint64, error) {
				return g.Call(unix.SYS_SET_MEMPOLICY, mode, nodes, count)
			})
		})
	})
}
