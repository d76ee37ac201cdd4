// Package layout names Drover's files on a node, and reads those that may be missing.
package layout

import (
	"errors"
	"io/fs"
	"os"
	"path"
	"strings"
)

// The folders that can hold all that the package, the tarball and the installer bring.
const (
	DefaultRoot = "/opt/drover"
	// SpareRoot is for GKE's Container-Optimized OS, whose /opt is read-only. Its nodes run their own programs from the folder above.
	SpareRoot = "/home/kubernetes/bin/drover"
)

// Root is the one of them that this node uses. An installed program knows that from its own path.
var Root = ownRoot()

func ownRoot() string {
	if program, _ := os.Executable(); strings.HasPrefix(program, SpareRoot+"/") {
		return SpareRoot
	}
	return DefaultRoot
}

// The files in Root.
const (
	Agent = "bin/drover-agent"
	Shim  = "bin/containerd-shim-drover-v2"
	// Helper is drover-helper, where runc takes it for CRIU.
	Helper = "criu/bin/criu"
	// Tar is drover-tar, in a folder that only CRIU has in its PATH.
	Tar        = "criu/tools/tar"
	Unit       = "share/drover-agent.service"
	DropIn     = "share/drover.toml"
	RuncConfig = "share/runc.conf"
	// Packaged exists if Root belongs to the Debian package.
	Packaged = "share/packaged"
)

// The files outside Root.
const (
	// Settings is the operator's, and overrides NodeSettings, which `drover-agent install` writes.
	Settings     = "/etc/drover/agent.yaml"
	NodeSettings = "/etc/drover/node.yaml"
	// Environment is read by the unit, and its FlagsVariable overrides both.
	Environment   = "/etc/default/drover-agent"
	FlagsVariable = "DROVER_AGENT_FLAGS"

	// Reservations lists the addresses that the node's CNI must not hand out.
	Reservations = "/var/lib/drover/reservations.json"

	// Priorities lists the CPU limits and weights that are changed for a pause.
	Priorities = "/run/drover/priorities.json"
	// CRIULogs is the folder, below /var/log, in which the logs of failed attempts are kept. The kubelet serves it.
	CRIULogs = "drover"
)

// Read returns a file's text, which is empty if there is no such file.
func Read(file string) (string, error) {
	content, err := os.ReadFile(file)
	if errors.Is(err, fs.ErrNotExist) {
		return "", nil
	}
	return string(content), err
}

// PreferOwnCRIU makes this process and the runc that it starts find Drover's CRIU before the system's.
func PreferOwnCRIU() { PrependPath(path.Join(Root, path.Dir(Helper))) }

// PrependPath puts a folder first in this process's PATH.
func PrependPath(dir string) {
	_ = os.Setenv("PATH", dir+":"+os.Getenv("PATH")) // Fails only for a NUL byte.
}
