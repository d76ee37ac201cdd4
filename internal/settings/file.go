package settings

import (
	"errors"
	"fmt"
	"io"
	"regexp"
	"strings"

	"github.com/google/shlex"
	"github.com/spf13/pflag"
	"go.yaml.in/yaml/v3"

	"drover.dev/drover/internal/layout"
)

// Setting is a value for the flag of that name.
type Setting struct {
	Name, Value string
	// Place is FILE:LINE, or empty for the command line.
	Place string
}

// Given returns the flags that have been set.
func Given(flags *pflag.FlagSet) (given []Setting) {
	flags.VisitAll(func(flag *pflag.Flag) {
		if flag.Changed {
			given = append(given, Setting{Name: flag.Name, Value: flag.Value.String()})
		}
	})
	return given
}

// Apply sets flags, so that of two settings of one flag the later counts. It reports every bad one.
func Apply(flags *pflag.FlagSet, settings []Setting) error {
	var errs []error
	for _, s := range settings {
		flag := flags.Lookup(s.Name)
		if flag == nil {
			errs = append(errs, fmt.Errorf("%s: unknown setting %q; `drover-agent --help` lists them", s.Place, s.Name))
		} else if err := flag.Value.Set(s.Value); err != nil {
			errs = append(errs, fmt.Errorf("%s: %s cannot be %q: %w", s.Place, s.Name, s.Value, err))
		} else {
			flag.Changed = true
		}
	}
	return errors.Join(errs...)
}

// ReadYAML reads lines of NAME: VALUE. A missing file has none.
func ReadYAML(path string) ([]Setting, error) {
	text, err := layout.Read(path)
	if err != nil {
		return nil, err
	}
	var settings []Setting
	lines := map[string]int{}
	for decoder := yaml.NewDecoder(strings.NewReader(text)); ; {
		var document yaml.Node
		if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
			return settings, nil
		} else if err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
		top := document.Content[0]
		if top.Kind != yaml.MappingNode && top.Tag != "!!null" {
			return nil, fmt.Errorf("%s:%d: want lines of NAME: VALUE", path, top.Line)
		}
		for i := 0; i < len(top.Content); i += 2 {
			key, value := top.Content[i], top.Content[i+1]
			place := fmt.Sprintf("%s:%d", path, key.Line)
			if first, twice := lines[key.Value]; twice {
				return nil, fmt.Errorf("%s: %s is already set in line %d", place, key.Value, first)
			}
			if value.Kind != yaml.ScalarNode || value.Tag == "!!null" {
				return nil, fmt.Errorf("%s: %s needs one plain value", place, key.Value)
			}
			lines[key.Value] = key.Line
			settings = append(settings, Setting{key.Value, value.Value, place})
		}
	}
}

// FormatYAML returns what ReadYAML reads as these settings, of which the later counts.
func FormatYAML(settings []Setting) ([]byte, error) {
	values := map[string]string{}
	for _, s := range settings {
		values[s.Name] = s.Value
	}
	return yaml.Marshal(values)
}

// assignment matches what is, or was meant to be, one of Drover's variables in a systemd environment file.
var assignment = regexp.MustCompile(`(?m)^([^#;=\n]*DROVER[^=\n]*)=[ \t]*(?:"((?s:[^"\\]|\\.)*)"|'([^']*)'|((?s:[^\n\\]|\\.)*))`)

// ReadEnvironment reads the flags that a systemd environment file puts in a variable. A missing file has none.
func ReadEnvironment(path, variable string) ([]Setting, error) {
	content, err := layout.Read(path)
	if err != nil {
		return nil, err
	}
	text := strings.ReplaceAll(content, "\r\n", "\n")
	place := func(offset int) string { return fmt.Sprintf("%s:%d", path, 1+strings.Count(text[:offset], "\n")) }
	var settings []Setting
	for _, match := range assignment.FindAllStringSubmatchIndex(text, -1) {
		at := match[0]
		if name := strings.TrimSpace(text[match[2]:match[3]]); name != variable {
			return nil, fmt.Errorf("%s: %+q has no effect; the line must begin with %s=", place(at), name, variable)
		}
		value := string(assignment.ExpandString(nil, "$2$3$4", text, match))
		words, err := shlex.Split(strings.ReplaceAll(value, "\\\n", ""))
		if err != nil {
			return nil, fmt.Errorf("%s: a quote is not closed", place(at))
		}
		for settings = nil; len(words) > 0; words = words[1:] {
			flag, value, joined := strings.Cut(words[0], "=")
			at += max(0, strings.Index(text[at:], flag))
			name, isFlag := strings.CutPrefix(flag, "--")
			if !isFlag || !joined && len(words) == 1 {
				return nil, fmt.Errorf("%s: want --NAME=VALUE, not %q", place(at), words[0])
			}
			if !joined {
				value, words = words[1], words[1:]
			}
			settings = append(settings, Setting{name, value, place(at)})
		}
	}
	return settings, nil
}
