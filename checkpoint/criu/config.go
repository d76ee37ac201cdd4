// Package criu dumps one container without its memory, and restores one frozen,
// both through runc.
package criu

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"

	"drover.dev/drover/checkpoint/bundle"
	"drover.dev/drover/checkpoint/criu/fixups"
	"drover.dev/drover/checkpoint/criu/image"
	"drover.dev/drover/internal/errclass"
)

// GhostLimit is the size of the largest deleted file that a process may hold open.
const GhostLimit = 1 << 30

// RuncConfig has the CRIU options of containers on the stock runtime.
const RuncConfig = "/etc/criu/runc.conf"

const (
	configAnnotation = "org.criu.config"
	configFile       = "criu.conf"
)

// DumpOptions are what any dump that Drover restores must be made with.
func DumpOptions() []string {
	return []string{
		// Drover holds its own lock, which outlasts CRIU and costs far less.
		"network-lock skip",
		"tcp-established",
		"skip-in-flight",
		"file-locks",
		fmt.Sprint("ghost-limit ", GhostLimit),
		"cgroup-yard " + fixups.Yard,
	}
}

// Adopt makes Drover the only source of a container's CRIU options, whatever its
// annotations say. Call it before runc sees the bundle.
func Adopt(b bundle.Bundle) error {
	return b.Annotate(configAnnotation, b.File(configFile))
}

// ConfigOf returns the file from which runc takes a container's CRIU options. It refuses a container that would choose
// them, and so the scripts that CRIU runs as root. A containerd that passes on all annotations allows that on the stock runtime.
func ConfigOf(b bundle.Bundle, spec *specs.Spec) (string, error) {
	switch _, named := spec.Annotations[configAnnotation]; {
	case Adopted(b, spec):
		return b.File(configFile), nil
	case named:
		return "", errclass.NeedsDroverRuntime.Errorf("the annotation %s sets CRIU's options", configAnnotation)
	}
	return RuncConfig, nil
}

// configure sets the options of the next dump or restore.
func configure(b bundle.Bundle, spec *specs.Spec, dir Dir, logName string, extra ...string) error {
	options := slices.Concat(DumpOptions(), extra, []string{
		// CRIU silently drops an optional value that does not follow "=".
		"manage-cgroups=" + cgroupMode(spec),
		"work-dir " + quote(string(dir)),
		"log-file " + logName,
	})
	if i := slices.IndexFunc(options, func(option string) bool { return strings.ContainsAny(option, "\n\x00") }); i >= 0 {
		return fmt.Errorf("the CRIU option %q would be read as several", options[i])
	}
	return os.WriteFile(b.File(configFile), []byte(strings.Join(options, "\n")+"\n"), 0o600)
}

func quote(path string) string { return `"` + strings.ReplaceAll(path, `"`, `\"`) + `"` }

// Dir is the work folder of one container's dump or restore.
type Dir string

// Images is the folder of CRIU's images.
func (d Dir) Images() image.Dir { return image.Dir(d.file("images")) }

// Create makes the folder, for root alone.
func (d Dir) Create() error { return os.MkdirAll(string(d.Images()), 0o700) }

func (d Dir) file(name string) string { return filepath.Join(string(d), name) }

// Adopted reports whether a container takes its CRIU options from Drover.
func Adopted(b bundle.Bundle, spec *specs.Spec) bool {
	return spec.Annotations[configAnnotation] == b.File(configFile)
}

// AddOptions adds to the options of a dump that is prepared and has not started.
func AddOptions(b bundle.Bundle, options []string) error {
	if len(options) == 0 {
		return nil
	}
	file, err := os.OpenFile(b.File(configFile), os.O_WRONLY|os.O_APPEND, 0)
	if err != nil {
		return err
	}
	_, err = file.WriteString(strings.Join(options, "\n") + "\n")
	return errors.Join(err, file.Close())
}
