package criu

import "github.com/opencontainers/runtime-spec/specs-go"

// labelOptions give the restored processes, and the file systems that CRIU mounts, the replacement's SELinux
// labels. The old pod's categories are another pod's here, and do not match the replacement's files.
func labelOptions(spec *specs.Spec) (options []string) {
	if spec.Process.SelinuxLabel != "" {
		options = append(options, "lsm-profile "+quote("selinux:"+spec.Process.SelinuxLabel))
	}
	if spec.Linux.MountLabel != "" {
		options = append(options, "lsm-mount-context "+quote(spec.Linux.MountLabel))
	}
	return options
}
