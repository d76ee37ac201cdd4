package pack

import (
	"context"
	"debug/elf"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"strconv"
	"strings"

	"drover.dev/drover/internal/layout"
)

// WriteTarball writes the nodes' files, in a folder named drover.
func (r Release) WriteTarball(b Build) error {
	t := r.newTree()
	defer t.remove()
	r.addNodeFiles(t, "drover", b)
	return t.archive(r.out(Tarball(b.Architecture)), r.Fast)
}

// WriteDebian writes the nodes' package, with dpkg-deb.
func (r Release) WriteDebian(ctx context.Context, b Build) error {
	t := r.newTree()
	defer t.remove()
	r.addNodeFiles(t, layout.DefaultRoot, b)
	t.write(path.Join(layout.DefaultRoot, layout.Packaged), []byte("This folder belongs to the Debian package drover-node.\n"), 0o644)
	t.place("usr/bin/drover-agent", func(link string) error { return os.Symlink(path.Join(layout.DefaultRoot, layout.Agent), link) })
	t.copy("usr/share/doc/drover-node/copyright", r.source("LICENSE"))
	t.copyAll("DEBIAN", r.source("deploy/debian"),
		"${VERSION}", r.debianVersion(), "${ARCHITECTURE}", b.Architecture, "${KIB}", strconv.FormatInt(t.bytes>>10, 10))
	if t.err != nil {
		return t.err
	}
	compression := "-Zgzip"
	if r.Fast {
		compression = "-Znone"
	}
	command := exec.CommandContext(ctx, "dpkg-deb", "--root-owner-group", compression, "--build", t.dir, r.out(Debian(b.Architecture)))
	command.Env = append(os.Environ(), fmt.Sprint("SOURCE_DATE_EPOCH=", epoch.Unix()))
	if output, err := command.CombinedOutput(); err != nil {
		return fmt.Errorf("dpkg-deb: %w: %s", err, output)
	}
	return nil
}

// addNodeFiles puts what belongs in layout.DefaultRoot at top.
func (r Release) addNodeFiles(t *tree, top string, b Build) {
	for _, program := range []string{layout.Agent, layout.Shim} {
		t.copy(path.Join(top, program), filepath.Join(b.Programs, path.Base(program)))
	}
	t.copy(path.Join(top, layout.Helper), filepath.Join(b.Programs, "drover-helper"))
	t.copy(path.Join(top, layout.Tar), filepath.Join(b.Programs, "drover-tar"))
	for _, file := range []string{layout.Unit, layout.DropIn, layout.RuncConfig} {
		t.copy(path.Join(top, file), r.source("deploy/node/"+path.Base(file)))
	}
	r.addLicences(t, path.Join(top, "share/licences"), b)
	addCRIU(t, path.Join(top, path.Dir(path.Dir(layout.Helper))), b.CRIU)
}

func (r Release) addLicences(t *tree, dir string, b Build) {
	t.copy(path.Join(dir, "LICENSE"), r.source("LICENSE"))
	if b.Licences != "" {
		t.copyAll(dir, b.Licences)
	}
}

// addCRIU lays CRIU out as drover-helper expects it.
func addCRIU(t *tree, top, root string) {
	program := filepath.Join(root, "usr/sbin/criu")
	t.copy(top+"/sbin/criu", program)
	libraries := map[string]string{}
	t.err = errors.Join(t.err, findLibraries(root, program, libraries))
	for name, file := range libraries {
		if strings.HasPrefix(name, "ld-linux") {
			// The process is named after the loader.
			t.copy(top+"/libexec/criu", file)
		} else {
			t.copy(top+"/lib/"+name, file)
		}
	}
	t.copy(top+"/licences/packages", filepath.Join(root, "packages"))
	t.copyAll(top+"/licences/common-licenses", filepath.Join(root, "usr/share/common-licenses"))
	copyrights, _ := filepath.Glob(filepath.Join(root, "usr/share/doc/*/copyright"))
	for _, file := range copyrights {
		t.copy(top+"/licences/"+filepath.Base(filepath.Dir(file))+".copyright", file)
	}
}

// findLibraries adds the shared libraries in root that a file needs, and those that they need.
func findLibraries(root, file string, found map[string]string) error {
	object, err := elf.Open(file)
	if err != nil {
		return err
	}
	defer object.Close()
	names, err := object.ImportedLibraries()
	for _, name := range names {
		if found[name] != "" {
			continue
		}
		matches, _ := filepath.Glob(filepath.Join(root, "usr/lib/*-linux-gnu", name))
		if len(matches) != 1 {
			return fmt.Errorf("%s needs %s, of which %s has %d", file, name, root, len(matches))
		}
		found[name] = matches[0]
		err = errors.Join(err, findLibraries(root, matches[0], found))
	}
	return err
}
