package setup

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"drover.dev/drover/network"
)

const sysctlRoot = "/proc/sys/"

// sysctls holds values by their paths below /proc/sys.
type sysctls map[string]string

var (
	// podSysctls are the trees that belong to a pod's network and IPC namespaces.
	podSysctls = []string{"net", "fs/mqueue", "kernel/msgmax", "kernel/msgmnb", "kernel/msgmni", "kernel/sem",
		"kernel/shmall", "kernel/shmmax", "kernel/shmmni", "kernel/shm_rmid_forced"}
	// ignoredSysctls belong to the node, a link or Drover, are random, or are old names of others.
	ignoredSysctls = regexp.MustCompile(`/(nf_hooks_lwtunnel|nf_conntrack_(max|expect_max|buckets)|tcp_allowed_congestion_control|` +
		`mtu|use_oif_addrs_only|tcp_fastopen_key|base_reachable_time|retrans_time)$`)
	// nodeLimits are what privileged init containers commonly raise. Drover does not change a node.
	nodeLimits = []string{"vm/max_map_count", "vm/overcommit_memory", "fs/aio-max-nr", "fs/nr_open", "fs/inotify/max_user_instances"}
	// A link's settings start as those of "default", or for neighbours as those that lo has.
	ofLink = regexp.MustCompile(`^(net/ipv[46]/(conf|neigh))/[^/]+/`)
)

// readSysctls reads what can be written in the calling thread's namespaces.
func readSysctls(trees []string) sysctls {
	values := sysctls{}
	for _, tree := range trees {
		_ = filepath.WalkDir(sysctlRoot+tree, func(file string, entry fs.DirEntry, err error) error {
			if err != nil || entry.IsDir() || ignoredSysctls.MatchString(file) {
				return nil //nolint:nilerr // Which settings there are depends on the kernel.
			}
			if info, err := entry.Info(); err == nil && info.Mode()&0o600 == 0o600 {
				if value, err := os.ReadFile(file); err == nil {
					values[strings.TrimPrefix(file, sysctlRoot)] = strings.TrimSpace(string(value))
				}
			}
			return nil
		})
	}
	return values
}

// initial returns the value that a setting has in a new namespace, whose values s holds.
func (s sysctls) initial(name string) (string, bool) {
	if value, ok := s[name]; ok {
		return value, true
	}
	model := "$1/default/"
	if strings.Contains(name, "/neigh/") {
		model = "$1/lo/"
	}
	value, ok := s[ofLink.ReplaceAllString(name, model)]
	return value, ok
}

// inIPC runs f with the thread in an IPC namespace, or in a new one if the path is empty. The thread must be locked.
func inIPC(path string, f func() error) error {
	own, err := os.Open("/proc/thread-self/ns/ipc")
	if err != nil {
		return err
	}
	defer own.Close()
	if path == "" {
		err = unix.Unshare(unix.CLONE_NEWIPC)
	} else if other, openErr := os.Open(path); openErr != nil {
		err = openErr
	} else {
		err = errors.Join(unix.Setns(int(other.Fd()), unix.CLONE_NEWIPC), other.Close())
	}
	if err != nil {
		return fmt.Errorf("enter the pod's IPC namespace: %w", err)
	}
	return errors.Join(f(), unix.Setns(int(own.Fd()), unix.CLONE_NEWIPC))
}

// inScratch runs f in new network and IPC namespaces, which end with it.
func inScratch(p network.Pod, f func() error) error {
	return p.Enter(func() error {
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			return err
		}
		return inIPC("", f)
	})
}

// withSysctls runs f in the pod's namespaces. It is given the values of a new namespace, many of which
// depend on the node's memory and kernel.
func withSysctls(p network.Pod, ipc string, f func(defaults sysctls) error) error {
	var defaults sysctls
	if err := inScratch(p, func() error { defaults = readSysctls(podSysctls); return nil }); err != nil {
		return err
	}
	return p.Enter(func() error { return inIPC(ipc, func() error { return f(defaults) }) })
}

// splitSysctls returns those that somebody has set, and those that have their defaults.
func splitSysctls(defaults sysctls) (changed, usual sysctls) {
	changed, usual = sysctls{}, sysctls{}
	for name, value := range readSysctls(podSysctls) {
		if initial, known := defaults.initial(name); known && value == initial {
			usual[name] = value
		} else {
			changed[name] = value
		}
	}
	return changed, usual
}

// ChangedSysctls describes those of the pod that somebody has set.
func ChangedSysctls(pod network.Pod, ipc string) (described []string, err error) {
	err = withSysctls(pod, ipc, func(defaults sysctls) error {
		changed, _ := splitSysctls(defaults)
		described = changed.describe()
		return nil
	})
	return described, err
}

// AllSysctls is like ChangedSysctls, and has the others too.
func AllSysctls(pod network.Pod, ipc string) (described []string, err error) {
	err = pod.Enter(func() error {
		return inIPC(ipc, func() error { described = readSysctls(podSysctls).describe(); return nil })
	})
	return described, err
}

func (s sysctls) describe() (described []string) {
	for _, name := range slices.Sorted(maps.Keys(s)) {
		described = append(described, fmt.Sprintf("%s set to %.100q", sysctlTitle(name), s[name]))
	}
	return described
}

// install gives the calling thread's namespaces these values, and the defaults for all else. It leaves one that is
// as in usual: the pod's spec or CNI may ask for what is the default only on the source.
func (s sysctls) install(usual, defaults sysctls) error {
	// Some settings change others, such as ip_forward those of each link.
	const passes = 4
	for pass := 1; ; pass++ {
		present := readSysctls(podSysctls)
		for name := range s {
			// Only names that were found here are opened.
			if _, ok := present[name]; !ok && !slices.ContainsFunc(fallbackTunnels, func(link string) bool { return strings.Contains(name, "/"+link+"/") }) {
				return sysctlError(name, errors.New("the target's kernel has no such setting"))
			}
		}
		settled := true
		for _, name := range slices.Sorted(maps.Keys(present)) {
			value, known := s[name]
			if was, had := usual[name]; !known && (!had || was != present[name]) {
				value, known = defaults.initial(name)
			}
			if !known || value == present[name] {
				continue
			}
			settled = false
			if err := os.WriteFile(sysctlRoot+name, []byte(value+"\n"), 0); pass == passes {
				return sysctlError(name, errors.Join(err, fmt.Errorf("it does not take the value %.100q", value)))
			}
		}
		if settled {
			return nil
		}
	}
}

// requireOfNode fails if one of this node's limits is lower.
func (s sysctls) requireOfNode() error {
	for name, value := range readSysctls(nodeLimits) {
		have, _ := strconv.ParseInt(value, 10, 64)
		if want, _ := strconv.ParseInt(s[name], 10, 64); have < want {
			return sysctlError(name, fmt.Errorf("a privileged container may have raised it to %d on the source node, and the target has %d", want, have))
		}
	}
	return nil
}

func sysctlError(name string, cause error) error {
	return &Error{sysctlTitle(name), cause}
}

func sysctlTitle(name string) string {
	return fmt.Sprintf("the sysctl %.200s", strings.ReplaceAll(name, "/", "."))
}
