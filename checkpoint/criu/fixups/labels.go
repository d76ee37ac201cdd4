package fixups

import (
	"github.com/checkpoint-restore/go-criu/v7/crit/images/fdinfo"
	"github.com/opencontainers/runtime-spec/specs-go"

	"drover.dev/drover/checkpoint/criu/image"
)

// RelabelSockets gives sockets the replacement's SELinux label. CRIU's options for labels leave them out.
func RelabelSockets(dir image.Dir, spec *specs.Spec) error {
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
