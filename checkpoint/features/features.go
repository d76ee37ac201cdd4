// Package features keeps from a pod the kernel features that CRIU cannot carry and that programs do without by
// themselves. To the pod, the kernel seems to lack them.
package features

import (
	"fmt"
	"slices"
	"strings"
)

// Annotation repeats the API's AnnotationEnable, since the shim links no Kubernetes package.
const Annotation = "drover.dev/enable"

// Feature is a name in the annotation.
type Feature string

const (
	// MPTCP is what a Go server listens with, if the kernel has it.
	MPTCP Feature = "mptcp"
	// IOUring is used by libuv and MariaDB, among others.
	IOUring Feature = "io_uring"
	// ProtectionKeys are used by V8, if the CPU has them. CRIU restores a process without its keys.
	ProtectionKeys Feature = "pkeys"
	// AIO is Linux's own, which MariaDB and nginx use. CRIU loses the requests in flight.
	AIO Feature = "aio"
	// AMX is asked for by numerical libraries. CRIU restores a process without the permission.
	AMX Feature = "amx"
	// Landlock is a sandbox that a process enters by itself. CRIU restores it outside.
	Landlock Feature = "landlock"
	// Keyrings hold keys in the kernel, where CRIU leaves them. The default seccomp profiles forbid them too.
	Keyrings Feature = "keyrings"
	// SyscallDispatch lets an emulator catch its own system calls, and would catch CRIU's.
	SyscallDispatch Feature = "syscall_dispatch"
	// Sealing makes a mapping unchangeable, and CRIU restores it unsealed.
	Sealing Feature = "mseal"
)

var all = []Feature{MPTCP, IOUring, ProtectionKeys, AIO, AMX, Landlock, Keyrings, SyscallDispatch, Sealing}

// Invisible returns the features of which not every node can see whether a process uses them.
func Invisible() []Feature { return []Feature{Landlock, Keyrings, SyscallDispatch} }

// IsEnabledBy reports whether a pod's annotations ask for the feature.
func (f Feature) IsEnabledBy(annotations map[string]string) bool {
	absent, err := Absent(annotations)
	return err == nil && !slices.Contains(absent, f)
}

// Absent returns the features that a pod with these annotations does not get.
func Absent(annotations map[string]string) ([]Feature, error) {
	absent, list := slices.Clone(all), strings.TrimSpace(annotations[Annotation])
	if list == "" {
		return absent, nil
	}
	for name := range strings.SplitSeq(list, ",") {
		feature := Feature(strings.TrimSpace(name))
		if !slices.Contains(all, feature) {
			return nil, fmt.Errorf("%.40q is not one of %q; separate several with commas", feature, all)
		}
		absent = slices.DeleteFunc(absent, func(f Feature) bool { return f == feature })
	}
	return absent, nil
}

// Hint tells the user of a pod that holds the feature how to be rid of it.
func (f Feature) Hint() string {
	return fmt.Sprintf("a pod that starts with runtimeClassName: drover does without, unless its annotation %s names %s", Annotation, f)
}
