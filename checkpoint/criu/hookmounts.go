package criu

import (
	"encoding/hex"
	"fmt"
	"strings"

	"github.com/checkpoint-restore/go-criu/v7/crit/images/mnt"
	"github.com/opencontainers/runtime-spec/specs-go"

	"drover.dev/drover/checkpoint/bundle"
	"drover.dev/drover/checkpoint/criu/fixups"
	"drover.dev/drover/checkpoint/criu/image"
)

// nodeKey begins the name under which the images know a hook's mount. Its path on the node follows, in hexadecimal.
const nodeKey = "drover-node-"

func externalMount(from, to string) string {
	return "external " + quote(fmt.Sprintf("mnt[%s]:%s", from, to))
}

// leaveHookMounts returns the options of a dump.
func leaveHookMounts(b bundle.Bundle) (options []string, err error) {
	mounts, err := b.HookMounts()
	for _, m := range mounts {
		if m.Source != "" {
			options = append(options, externalMount(m.Path, nodeKey+hex.EncodeToString([]byte(m.Source))))
		}
	}
	return options, err
}

// leaveMasks returns those that keep a dump from packing fixups.Masks.
func leaveMasks(b bundle.Bundle, spec *specs.Spec) (options []string, err error) {
	pid, err := b.Pid()
	if err != nil {
		return nil, err
	}
	masks, err := fixups.Masks(pid, spec)
	for _, path := range masks {
		options = append(options, externalMount(path, fixups.MaskKey))
	}
	return options, err
}

// bindHookMounts returns the options of a restore, which drops what hooks have mounted by then.
func bindHookMounts(images image.Dir) (options []string, err error) {
	mounts, err := image.Entries[mnt.MntEntry](images.Find("mountpoints-*")...)
	for _, m := range mounts {
		encoded, isNodes := strings.CutPrefix(m.GetExtKey(), nodeKey)
		if source, err := hex.DecodeString(encoded); isNodes && err == nil {
			options = append(options, externalMount(m.GetExtKey(), string(source)))
		}
	}
	return options, err
}
