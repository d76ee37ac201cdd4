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
	return image.Edit(dir.Find("fdinfo-*"), func(d *fdinfo.FdinfoEntry) bool {
		if d.XattrSecuritySelinux != nil {
			d.XattrSecuritySelinux = &spec.Process.SelinuxLabel
		}
		return true
	})
}
