package criu

import (
	"path/filepath"
	"slices"

	"github.com/moby/sys/mountinfo"
	"github.com/opencontainers/runtime-spec/specs-go"

	"drover.dev/drover/checkpoint/bundle"
	"drover.dev/drover/checkpoint/proc/freezer"
)

const cgroupRoot = "/sys/fs/cgroup"

// cgroupMode is how CRIU is to treat a container's cgroups. It has to follow them
// only to rebuild a cgroup namespace. In neither mode does it touch the limits of
// a cgroup that exists, and runc has made the replacement's from its own spec.
func cgroupMode(spec *specs.Spec) string {
	if hasCgroupNamespace(spec) {
		return "soft"
	}
	return "ignore"
}

// cgroupViews returns the options that show a restored container its own cgroups
// in /sys/fs/cgroup. On cgroup v1 runc would show it the shim's, and a program
// that sizes itself by its limits would find none.
func cgroupViews(spec *specs.Spec) ([]string, error) {
	if freezer.Unified() || hasCgroupNamespace(spec) {
		return nil, nil
	}
	hierarchies, err := mountinfo.GetMounts(func(m *mountinfo.Info) (skip, stop bool) {
		return m.FSType != "cgroup" || filepath.Dir(m.Mountpoint) != cgroupRoot, false
	})
	var options []string
	for _, m := range hierarchies {
		own := filepath.Join(m.Mountpoint, bundle.CgroupPath(spec))
		options = append(options, externalMount(m.Mountpoint, own))
	}
	return options, err
}

func hasCgroupNamespace(spec *specs.Spec) bool {
	return slices.ContainsFunc(spec.Linux.Namespaces, func(ns specs.LinuxNamespace) bool { return ns.Type == specs.CgroupNamespace })
}
