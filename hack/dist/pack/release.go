// Package pack turns built programs and the deploy folder into what operators install. The same files always give the
// same artifacts.
package pack

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"drover.dev/drover/hack/lab/image"
)

// The artifacts that serve every architecture.
const (
	Chart           = "drover-chart.tgz"
	Manifest        = "install.yaml"
	ControllerImage = "drover-controller.tar"
	InstallerImage  = "drover-installer.tar"
)

// DefaultRegistry is in the images' names in the deploy folder.
const DefaultRegistry = "drover.dev"

// Tarball names the nodes' tarball.
func Tarball(architecture string) string { return "drover-node_" + architecture + ".tar.gz" }

// Debian names the nodes' Debian package.
func Debian(architecture string) string { return "drover-node_" + architecture + ".deb" }

// Release writes artifacts.
type Release struct {
	// Checkout is the source tree, and Out the folder to write to.
	Checkout, Out string
	// Version is as `git describe` prints it.
	Version string
	// Registry begins the images' names.
	Registry string
	// Fast trades size for time.
	Fast bool
}

// Build is the inputs for one architecture.
type Build struct {
	// Architecture is named as in Go and in Debian.
	Architecture string
	// Programs is the folder of Drover's programs.
	Programs string
	// CRIU is a tree from cache.CRIURoot.
	CRIU string
	// Licences, if set, is a folder with the licences of the modules in the programs.
	Licences string
}

var (
	tagged    = regexp.MustCompile(`^v?(\d+\.\d+\.\d+(?:-[0-9A-Za-z.-]+)?)$`)
	pastTag   = regexp.MustCompile(`-(\d+-g[0-9a-f]+(?:-dirty)?|dirty)$`)
	notInName = regexp.MustCompile(`[^0-9A-Za-z-]`)
)

// SemVer is the version of the chart, and the images' tag.
func (r Release) SemVer() string {
	if match := tagged.FindStringSubmatch(r.Version); match != nil {
		return match[1]
	}
	return "0.0.0-g" + notInName.ReplaceAllString(r.Version, "-")
}

// debianVersion sorts a candidate before its release, and later commits after it.
func (r Release) debianVersion() string {
	version := pastTag.ReplaceAllString(r.SemVer(), "+$1")
	base, after, past := strings.Cut(version, "+")
	if version = strings.Replace(base, "-", "~", 1); past {
		version += "+" + after
	}
	return strings.ReplaceAll(version, "-", ".")
}

// ImageName returns the reference of drover-controller or drover-installer.
func (r Release) ImageName(name string) string {
	return fmt.Sprintf("%s/%s:%s", r.Registry, name, r.SemVer())
}

func (r Release) source(name string) string { return filepath.Join(r.Checkout, name) }

func (r Release) out(name string) string { return filepath.Join(r.Out, name) }

// WriteControllerImage writes one archive for all the builds.
func (r Release) WriteControllerImage(builds ...Build) error {
	return r.writeImage(ControllerImage, "/drover-controller", builds, func(t *tree, b Build) {
		t.copy("drover-controller", filepath.Join(b.Programs, "drover-controller"))
		r.addLicences(t, "licences", b)
	})
}

// WriteInstallerImage writes one archive for all the builds.
func (r Release) WriteInstallerImage(builds ...Build) error {
	return r.writeImage(InstallerImage, "/drover/bin/drover-agent", builds, func(t *tree, b Build) { r.addNodeFiles(t, "drover", b) })
}

func (r Release) writeImage(archive, program string, builds []Build, fill func(*tree, Build)) error {
	var specs []image.Spec
	for _, build := range builds {
		t := r.newTree()
		defer t.remove()
		if fill(t, build); t.err != nil {
			return t.err
		}
		specs = append(specs, image.Spec{
			Name: r.ImageName(strings.TrimSuffix(archive, ".tar")), Architecture: build.Architecture, Root: t.dir, Entrypoint: []string{program},
		})
	}
	return image.Write(r.out(archive), specs[0], specs[1:]...)
}

// WritePlugin writes kubectl-drover.
func (r Release) WritePlugin(b Build) error {
	program, err := os.ReadFile(filepath.Join(b.Programs, "kubectl-drover"))
	if err != nil {
		return err
	}
	return os.WriteFile(r.out("kubectl-drover_linux_"+b.Architecture), program, 0o755)
}
