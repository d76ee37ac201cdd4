package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"strings"

	"github.com/coreos/go-systemd/v22/unit"
	"github.com/google/shlex"
)

// serviceUnit is what the lab honours of a systemd unit.
type serviceUnit struct {
	command, env, directories []string
	slice                     string
}

// unitDirectories are the settings with which a unit asks for folders, and where systemd makes them.
var unitDirectories = map[string]string{"RuntimeDirectory": "/run", "StateDirectory": "/var/lib"}

// parseUnit finds the files that the unit names at locate(name).
func parseUnit(file io.Reader, locate func(string) string) (serviceUnit, error) {
	var service serviceUnit
	options, err := unit.DeserializeOptions(file)
	if err != nil {
		return service, err
	}
	for _, option := range options {
		if option.Section != "Service" {
			continue
		}
		words, err := shlex.Split(strings.ReplaceAll(option.Value, "\\\n", " "))
		if err != nil {
			return service, fmt.Errorf("%s: %w", option.Name, err)
		}
		switch option.Name {
		case "ExecStart":
			service.command = words
		case "Slice":
			service.slice = option.Value
		case "Environment":
			service.env = append(service.env, words...)
		case "EnvironmentFile":
			assignments, err := readEnvironment(option.Value, locate)
			if err != nil {
				return service, fmt.Errorf("%s: %w", option.Name, err)
			}
			service.env = append(service.env, assignments...)
		}
		if parent, ok := unitDirectories[option.Name]; ok {
			for _, word := range words {
				service.directories = append(service.directories, path.Join(parent, word))
			}
		}
	}
	if service.command = expand(service.command, service.env); len(service.command) == 0 {
		return service, errors.New("the unit has no ExecStart")
	}
	return service, nil
}

// readEnvironment wants values with spaces quoted. After a "-" the file may be missing.
func readEnvironment(setting string, locate func(string) string) ([]string, error) {
	name, optional := strings.CutPrefix(setting, "-")
	text, err := os.ReadFile(locate(name))
	if err != nil && (!optional || !errors.Is(err, os.ErrNotExist)) {
		return nil, err
	}
	return shlex.Split(string(text))
}

// expand follows systemd: $NAME as a word of its own becomes any number of words, and ${NAME} is replaced in place.
func expand(command, env []string) []string {
	values := map[string]string{}
	for _, assignment := range env {
		name, value, _ := strings.Cut(assignment, "=")
		values[name] = value
	}
	var expanded []string
	for _, word := range command {
		if name, ok := strings.CutPrefix(word, "$"); ok && !strings.HasPrefix(name, "{") {
			expanded = append(expanded, strings.Fields(values[name])...)
		} else {
			expanded = append(expanded, os.Expand(word, func(name string) string { return values[name] }))
		}
	}
	return expanded
}
