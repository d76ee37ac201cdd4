package criu

import (
	"github.com/checkpoint-restore/go-criu/v7/crit/images/fdinfo"
	"github.com/opencontainers/runtime-spec/specs-go"

	"drover.dev/drover/checkpoint/criu/image"
)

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

// relabelSockets does the same for sockets, which those options leave with the labels that they had.
func relabelSockets(dir image.Dir, spec *specs.Spec) error {
	if spec.Process.SelinuxLabel == "" {
		return nil
	}
	for _, path := range dir.Find("fdinfo-*") {
		err := image.Rewrite(path, func(descriptors []*fdinfo.FdinfoEntry) ([]*fdinfo.FdinfoEntry, error) {
			for _, d := range descriptors {
				if d.XattrSecuritySelinux != nil {
					d.XattrSecuritySelinux = &spec.Process.SelinuxLabel
				}
			}
			return descriptors, nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}
