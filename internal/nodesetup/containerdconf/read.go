package containerdconf

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"strings"

	"github.com/pelletier/go-toml/v2"

	"drover.dev/drover/internal/layout"
)

// table is a TOML table whose keys are containerd's affair.
type table = map[string]any

// header is what matters here of a configuration file.
type header struct {
	Version int      `toml:"version"`
	Imports []string `toml:"imports"`
	Plugins struct {
		Old plugin `toml:"io.containerd.grpc.v1.cri"`
		New plugin `toml:"io.containerd.cri.v1.runtime"`
	} `toml:"plugins"`
}

type plugin struct {
	Containerd runtimes `toml:"containerd"`
}

type runtimes struct {
	Default string           `toml:"default_runtime_name"`
	ByName  map[string]table `toml:"runtimes"`
}

// Config is a configuration with all that it imports, but for the drover runtime that Drover added.
type Config struct {
	// Text is that of all its files.
	Text string
	// version is that of the last file. containerd reads the merged files in it, so a drop-in must not change it.
	version int
	// newTables says that it has runtimes where version 3 has them. containerd then ignores those of version 2,
	// whichever version the files claim.
	newTables bool
	runtimes  runtimes
}

// Read takes the files in containerd's order. Its errors name the file and the line.
func Read(path string) (Config, error) {
	c := Config{runtimes: runtimes{ByName: map[string]table{}}}
	seen := map[string]bool{}
	for pending := []string{path}; len(pending) > 0; pending = pending[1:] {
		file := pending[0]
		if seen[file] || filepath.Base(file) == dropInName {
			continue
		}
		seen[file] = true
		text, top, err := load(file)
		if err != nil {
			return c, err
		}
		own := top.Plugins.New.Containerd
		c.Text, c.version, c.newTables = c.Text+text, cmp.Or(top.Version, c.version), c.newTables || own.ByName != nil
		if old := top.Plugins.Old.Containerd; top.Version == 2 {
			if own.Default = cmp.Or(own.Default, old.Default); own.ByName == nil {
				own.ByName = old.ByName
			}
		}
		c.runtimes.merge(own)
		for _, pattern := range absolute(file, top.Imports) {
			matches, _ := filepath.Glob(pattern)
			pending = append(pending, matches...)
		}
	}
	return c, nil
}

func (r *runtimes) merge(later runtimes) {
	r.Default = cmp.Or(later.Default, r.Default)
	for name, settings := range later.ByName {
		merged, options := table{}, table{}
		for _, layer := range []table{r.ByName[name], settings} {
			maps.Copy(merged, layer)
			more, _ := layer[optionsKey].(table)
			maps.Copy(options, more)
		}
		if merged[optionsKey] != nil {
			merged[optionsKey] = options
		}
		r.ByName[name] = merged
	}
}

func load(path string) (text string, top header, err error) {
	if text, err = layout.Read(path); err != nil {
		return "", top, err
	}
	if strings.HasPrefix(text, "\ufeff") {
		return "", top, fmt.Errorf("%s:1: containerd cannot read a file that begins with a byte order mark; save it without one", path)
	}
	// What k3s rendered has the block of its template.
	err = toml.Unmarshal([]byte(WithoutBlock(text)), &top)
	if syntax, ok := errors.AsType[*toml.DecodeError](err); ok {
		line, _ := syntax.Position()
		return "", top, fmt.Errorf("%s:%d: %w", path, line, err)
	} else if err != nil {
		return "", top, fmt.Errorf("%s: %w", path, err)
	}
	// containerd brings a file of version 1, or of none, up to date before it merges others.
	if top.Version < 0 || top.Version > lastVersion {
		line := 1 + strings.Count(text[:max(0, topLevelKey(text, "version"))], "\n")
		return "", top, fmt.Errorf("%s:%d: version %d is not one that this release of Drover knows", path, line, top.Version)
	}
	return text, top, nil
}
