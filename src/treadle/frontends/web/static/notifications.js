// A service worker, since a phone's browser shows notifications only through one. It sees no request.
addEventListener("notificationclick", (event) => {
  event.notification.close();
  event.waitUntil(clients.openWindow(event.notification.data));
});
