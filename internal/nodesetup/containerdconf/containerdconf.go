// Package containerdconf adds the drover runtime to containerd's configuration, and takes it out again. It only ever
// inserts text, so comments, order and line ends stay, and removing gives back the same bytes.
package containerdconf

import (
	"path/filepath"
	"strings"

	"github.com/pelletier/go-toml/v2/unstable"

	"drover.dev/drover/internal/layout"
)

const (
	dropInName = "drover.toml"
	// ownImport is a pattern, so that containerd starts also if the drop-in is gone, and narrow, so that it wakes no other file.
	ownImport  = "conf.d/drover*.toml"
	importItem = "'" + ownImport + "', "
	importLine = "imports = ['" + ownImport + "'] # Added by drover-agent install."

	// newVersion is the newest that every supported containerd reads.
	newVersion  = 3
	lastVersion = 4
	newConfig   = importLine + "\nversion = 3 # Added by drover-agent install.\n"

	baseTemplate = `{{ template "base" . }}{{/* Added by drover-agent install. */}}` + "\n"
)

// Files holds new contents, by path. An empty one means that the file is to go.
type Files map[string]string

// Add returns the files that give the configuration at path the runtime of dropIn, which is in version 3. That runtime
// inherits the default one's settings.
func Add(path, dropIn string) (Files, error) {
	text, top, dropIn, err := loadFor(path, dropIn)
	if err != nil {
		return nil, err
	}
	if strings.TrimSpace(text) == "" {
		return Files{path: newConfig + text, ownDropIn(path): dropIn}, nil
	}
	for _, pattern := range absolute(path, top.Imports) {
		if covers(pattern) {
			return Files{filepath.Join(filepath.Dir(pattern), dropInName): dropIn}, nil
		}
	}
	return Files{path: withImport(text), ownDropIn(path): dropIn}, nil
}

// loadFor is load, and adapts dropIn to that configuration.
func loadFor(path, dropIn string) (text string, top header, adapted string, err error) {
	config, err := Read(path)
	if err == nil {
		adapted, err = config.adapt(dropIn)
	}
	if err == nil {
		text, top, err = load(path)
	}
	return text, top, adapted, err
}

// Remove returns the files that undo Add.
func Remove(path string) (Files, error) {
	text, top, err := load(path)
	if err != nil {
		return nil, err
	}
	files := Files{ownDropIn(path): ""}
	for _, pattern := range absolute(path, top.Imports) {
		// containerd would not start without a file that it imports by name.
		if dropIn := filepath.Join(filepath.Dir(pattern), dropInName); pattern == dropIn {
			files[dropIn] = "# Drover was uninstalled. Remove this file together with its import.\n"
		} else if covers(pattern) {
			files[dropIn] = ""
		}
	}
	if rest := strings.TrimPrefix(text, newConfig); rest != text && strings.TrimSpace(rest) == "" {
		files[path] = rest
	} else if rest := strings.NewReplacer(importLine+"\n", "", importLine+"\r\n", "", importItem, "").Replace(text); rest != text {
		files[path] = rest
	}
	return files, nil
}

// AddToTemplate is Add for k3s and RKE2, which write the configuration at path anew from a template at each start.
func AddToTemplate(path, dropIn string) (Files, error) {
	_, rendered, dropIn, err := loadFor(path, dropIn)
	if err != nil {
		return nil, err
	}
	runtime := dropIn[strings.Index(dropIn, "\n[")+1:]
	// The first of the templates that exists counts. A new one must suit the release, as what it rendered shows.
	names := templates(path)
	if rendered.Version < newVersion {
		names = names[1:]
	}
	for _, name := range names {
		if text, err := layout.Read(name); err != nil || text != "" {
			return Files{name: WithBlock(text, runtime)}, err
		}
	}
	return Files{names[0]: WithBlock(baseTemplate, runtime)}, nil
}

// RemoveFromTemplate returns the files that undo AddToTemplate.
func RemoveFromTemplate(path string) (Files, error) {
	files := Files{}
	for _, name := range templates(path) {
		text, err := layout.Read(name)
		if err != nil {
			return nil, err
		}
		if rest := WithoutBlock(text); rest == baseTemplate {
			files[name] = ""
		} else if rest != text {
			files[name] = rest
		}
	}
	return files, nil
}

func templates(path string) []string {
	return []string{filepath.Join(filepath.Dir(path), "config-v3.toml.tmpl"), path + ".tmpl"}
}

func ownDropIn(path string) string { return filepath.Join(filepath.Dir(path), "conf.d", dropInName) }

func absolute(path string, imports []string) (patterns []string) {
	for _, pattern := range imports {
		if !filepath.IsAbs(pattern) {
			pattern = filepath.Join(filepath.Dir(path), pattern)
		}
		patterns = append(patterns, filepath.Clean(pattern))
	}
	return patterns
}

// covers reports whether an import would take in a drop-in that is put in its folder.
func covers(pattern string) bool {
	matches, _ := filepath.Match(filepath.Base(pattern), dropInName)
	return matches && !strings.Contains(filepath.Dir(pattern), "*")
}

func withImport(text string) string {
	key := topLevelKey(text, "imports")
	if key < 0 {
		return importLine + lineEnd(text) + text
	}
	items := key + strings.Index(text[key:], "[") + 1
	return text[:items] + importItem + text[items:]
}

// topLevelKey returns the offset of a key that comes before any table, or -1.
func topLevelKey(text, name string) int {
	var parser unstable.Parser
	for parser.Reset([]byte(text)); parser.NextExpression() && parser.Expression().Kind == unstable.KeyValue; {
		if key := parser.Expression().Key(); key.Next() && strings.EqualFold(string(key.Node().Data), name) {
			return int(key.Node().Raw.Offset)
		}
	}
	return -1
}
