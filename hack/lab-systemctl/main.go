// Command lab-systemctl is systemctl on the lab's nodes that have the lab's supervisor in place of systemd.
package main

import (
	"errors"
	"fmt"
	"io/fs"
	"log"
	"os"
	"strings"

	"github.com/spf13/pflag"

	"drover.dev/drover/hack/lab/supervisor"
)

const services = supervisor.Client(supervisor.Socket)

func main() {
	log.SetFlags(0)
	now := pflag.Bool("now", false, "also start or stop")
	property := pflag.String("property", "", "what to show")
	pflag.Bool("value", false, "show only the value")
	pflag.Parse()
	if err := run(pflag.Arg(0), strings.TrimSuffix(pflag.Arg(1), ".service"), *now, *property); err != nil {
		log.Fatal(err)
	}
}

func run(verb, name string, now bool, property string) error {
	status, err := services.Status(name)
	if err != nil {
		return err
	}
	switch {
	case verb == "start", verb == "enable" && now:
		return start(name)
	case verb == "stop", verb == "disable" && now:
		return stop(status)
	case verb == "restart":
		return errors.Join(stop(status), start(name))
	case verb == "enable", verb == "disable", verb == "daemon-reload":
		return nil // A node never boots again, and a unit is read at each start.
	case verb == "is-active" && status.PID == 0:
		return errors.New("inactive")
	case verb == "is-active":
		_, err = fmt.Println("active")
	case verb == "show" && property == "KillMode":
		_, err = fmt.Println("process") // The supervisor's only one.
	default:
		err = fmt.Errorf("the lab's systemctl cannot do %q", os.Args[1:])
	}
	return err
}

func stop(status supervisor.Status) error {
	if status.Spec.Name == "" {
		return nil
	}
	return services.Stop(status.Spec.Name)
}

// start runs a service's unit, or else the command that the lab gave it.
func start(name string) error {
	file, err := os.Open("/etc/systemd/system/" + name + ".service")
	if errors.Is(err, fs.ErrNotExist) {
		return services.Start(name)
	} else if err != nil {
		return err
	}
	defer file.Close()
	service, err := parseUnit(file, func(path string) string { return path })
	if err != nil {
		return fmt.Errorf("read %s: %w", file.Name(), err)
	}
	for _, dir := range service.directories {
		if err := os.MkdirAll(dir, 0o700); err != nil {
			return err
		}
	}
	return services.Apply(supervisor.Spec{Name: name, Command: service.command, Env: service.env, InRootSlice: service.slice == "-.slice"})
}
